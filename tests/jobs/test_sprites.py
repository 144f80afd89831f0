import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.data.cache import open_store, with_pixel_art_settled
from ddpm_trainer.models.palette import with_palette
from tests.helpers import checkpoint, pixels, succeed
from tests.scenes import scene


def sprite(seed, size=(12, 16)):
    """A dark outline around four flat areas, on nothing."""
    colours = np.random.default_rng(seed).permutation([[230, 40, 40], [40, 200, 60], [60, 90, 240], [240, 220, 90]])
    image = np.full((*size, 4), [255, 255, 255, 0], np.uint8)
    image[1:-1, 1:-1] = [20, 20, 20 + seed, 255]
    image[2:-2, 2:-2, :3] = colours.reshape(2, 2, 3).repeat(size[0] // 2 - 2, 0).repeat(size[1] // 2 - 2, 1)
    return image


def read(images, **flags):
    Path("data").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(np.asarray(image)).save(f"data/{number}.png")
    reading = with_pixel_art_settled(ReadingOptions(data="data", **flags))
    return reading, open_store("data", reading)


def test_sprites_of_several_sizes_keep_every_pixel():
    reading, store = read([sprite(0), sprite(1, (8, 10))])
    assert reading.pixel_art and np.array_equal(store.pixels[0], sprite(0))
    assert np.array_equal(store.pixels[1][2:-2, 3:-3], sprite(1, (8, 10)))


def test_enlarged_sprites_are_brought_back_to_their_own_pixels():
    _, store = read([sprite(seed).repeat(10, 0).repeat(10, 1) for seed in range(2)])
    assert np.array_equal(store.pixels[:], [sprite(0), sprite(1)])


@pytest.mark.parametrize(
    ("images", "flags"),
    [
        ([scene(0), scene(1), sprite(0)], {}),
        ([255 * np.eye(16, dtype=np.uint8)], {}),
        ([sprite(0)], {"pixel_art": False}),
    ],
    ids=["photographs", "a mask", "switched off"],
)
def test_other_pictures_are_read_as_ever(images, flags):
    reading, store = read(images, **flags)
    assert not reading.pixel_art and reading.resize_filter == "bicubic" and store.pixels.shape[3] < 4


def test_the_palette_brings_a_speckled_sprite_back():
    clean = torch.tensor(sprite(0, (24, 24))).permute(2, 0, 1)[None] / 127.5 - 1
    speckled = clean + 0.1 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    finished = with_palette(speckled, 12)
    assert (finished - clean).abs().max() < 0.2 and torch.equal(finished[:, 3], clean[:, 3])
    inside = finished[0, :3, 2:12, 2:12]
    assert (inside[:, 1:] == inside[:, :-1]).all(0).float().mean() > 0.85
    assert with_palette(-torch.ones(1, 4, 4, 4), 12).isfinite().all()  # with nothing visible


def test_pixel_art_is_trained_sampled_and_laid_in_a_sheet(refused):
    read([sprite(seed) for seed in range(4)])
    succeed("train --data data --steps 1 --num-samples 0 --batch-size 2 --out run")
    assert checkpoint("run")["settings"]["recipe"] == "sprites"
    succeed("sample run --count 4 --steps 2 --out drawn")
    drawn = [pixels(path) for path in sorted(Path("drawn").glob("*.png"))]
    for image in drawn:
        assert set(image[..., 3].ravel()) == {0, 255} and 1 < len(np.unique(image.reshape(-1, 4), axis=0)) <= 13

    succeed("train --from run --no-pixel-art --steps 1 --num-samples 0 --batch-size 2 --out smooth")
    assert checkpoint("smooth")["settings"]["palette"] == 0

    succeed("sheet drawn --pick 3,0,2 --columns 2 --scale 2")
    sheet, frames = pixels("sheet.png"), json.loads(Path("sheet.json").read_text())["frames"]
    assert sheet.shape == (48, 64, 4) and not sheet[24:, 32:, 3].any()
    for number, (name, entry) in zip((3, 0, 2), frames.items(), strict=True):
        x, y, w, h = entry["frame"].values()
        assert name == f"sample-{number:06}.png" and np.array_equal(sheet[y : y + h : 2, x : x + w : 2], drawn[number])
    assert "exist already" in refused("sheet drawn")
    assert "no sample number 9" in refused("sheet drawn --pick 9 --out other.png")
