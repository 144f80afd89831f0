from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.core.images import to_pixels
from ddpm_trainer.data.dataset import DataReader
from ddpm_trainer.diffusion.tiling import blocks
from ddpm_trainer.evaluation.copies import Originals
from ddpm_trainer.models import tiled
from tests.helpers import assert_same_run, pixels, succeed
from tests.pretrained import pipelines
from tests.scenes import scene


def crops_of(picture, side):
    Path("big").mkdir()
    picture.save("big/only.png")
    return DataReader(print).dataset(ReadingOptions(data="big", image_size=side, crops=True), UsageOptions())


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texture")
    (folder / "data").mkdir()
    scene(0, (48, 64)).save(folder / "data/only.png")
    return f"train --recipe tiny --data {folder / 'data'} --image-size 8 --num-samples 1"


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    succeed(f"{job} --crops --mixture-clusters 3 --steps 4 --out {out}")
    return out


def test_crops_come_from_every_position_about_equally_often():
    places = 20 * np.dstack([*np.mgrid[:11, :13], np.zeros((11, 13))]).astype(np.uint8)
    stream = crops_of(Image.fromarray(places), 8).stream
    batch = stream.batch_at(0, 1, range(4800), 4800, torch.device("cpu"))
    corners = Counter(map(tuple, ((batch.images[:, :2, 0, 0] + 1) * 127.5 / 20).round().int().tolist()))
    assert set(corners) == {(y, x) for y in range(4) for x in range(6)}
    assert min(corners.values()) > 150 and max(corners.values()) < 250


def test_tiles_can_be_kept_on_a_gpu(monkeypatch):
    monkeypatch.setattr("ddpm_trainer.data.stream.is_gpu", lambda _: True)
    monkeypatch.setattr("ddpm_trainer.data.stream.memory_of", lambda _: 2**30)
    tiles = crops_of(scene(0, (16, 16)), 8).training
    batch = tiles.batch(np.arange(3), 0, range(3), 3, torch.device("cpu"))
    assert np.array_equal(to_pixels(batch.images / 2 + 0.5), tiles.store.pixels[tiles.rows[:3]])
    assert tiles.store.values.nbytes == tiles.store.values[:].nbytes


def test_a_copy_is_found_wherever_it_was_cut():
    def mosaic(first):
        return np.vstack([np.hstack([scene(first + 3 * y + x, (48, 48)) for x in range(3)]) for y in range(3)])

    corners = np.random.default_rng(0).integers(0, 112, (20, 2))
    originals = Originals(crops_of(Image.fromarray(mosaic(0)), 32).training)
    own, other = (np.stack([mosaic(first)[y : y + 32, x : x + 32] for y, x in corners]) for first in (0, 20))
    assert originals.are_copies(own).mean() >= 0.9 and originals.are_copies(other).mean() <= 0.1


def test_a_run_on_crops_resumes_to_the_bit(job, run):
    for flags in ("--stop-at-step 2", ""):
        succeed(f"{job} --crops --mixture-clusters 3 --steps 4 --out again {flags}")
    assert_same_run(run, "again")


@pytest.mark.parametrize("size", [(5, 7), (8, 8), (30, 100)])
def test_wrapped_blocks_cover_the_picture_once_with_tiles_that_repeat(size):
    covered, starts = torch.zeros(size), set()
    for block in blocks(size, (8, 8), 1, 32, wraps=True):
        block.kept.of(covered).add_(1)
        assert block.kept.inside(block.area).left >= 16
        starts |= {block.area.left + tile.left for tile in block.tiles}
    assert (covered == 1).all()
    assert all(start + size[1] in starts for start in starts if start + size[1] <= max(starts))


def test_any_size_is_drawn_and_blocks_do_not_show(run, monkeypatch):
    succeed(f"sample {run} --width 61 --height 5 --steps 2 --out whole")
    monkeypatch.setattr(tiled, "BLOCK_SIDE", 24)
    succeed(f"sample {run} --width 61 --height 5 --steps 2 --out parts")
    whole, parts = pixels("whole/sample-000000.png"), pixels("parts/sample-000000.png")
    assert whole.shape == (5, 61, 3) and whole.std() > 10 and np.abs(whole - parts).max() <= 1


def test_a_seamless_picture_is_what_lies_beyond_its_own_edges(run, monkeypatch):
    areas, sample_block = [], tiled.sample_block
    monkeypatch.setattr(
        tiled, "sample_block", lambda *given: areas.append((given[2], sample_block(*given))) or areas[0][1]
    )
    succeed(f"sample {run} --width 20 --height 14 --seamless --steps 2 --out drawn")
    ((block, image),) = areas
    assert not image.requires_grad  # or memory would grow with every tile and step
    kept = block.kept.inside(block.area)
    assert pixels("drawn/sample-000000.png").shape == (14, 20, 3)
    for down, across in ((2, 0), (0, 2)):
        moved = kept._replace(top=kept.top + down, left=kept.left + across).of(image)
        torch.testing.assert_close(moved, kept.of(image).roll((-down, -across), (2, 3)), atol=0.01, rtol=0)


def test_a_few_large_pictures_get_advice_and_their_model_draws_no_other_size(job, capsys, refused):
    succeed(f"{job} --steps 1 --out whole")
    assert "give --crops" in capsys.readouterr().err
    assert "trained with --crops" in refused("sample whole --seamless --out drawn")


@pytest.mark.parametrize("annotation", ["--class-conditional", "--with-masks"])
def test_a_few_large_scans_with_labels_or_masks_are_not_taken_for_textures(annotation, capsys):
    for number, label in enumerate(("benign", "malignant")):
        Path("scans", label).mkdir(parents=True)
        scene(number, (48, 64)).save(f"scans/{label}/{number}.png")
        scene(number, (48, 64)).convert("1").save(f"scans/{label}/{number}_mask.png")
    succeed(f"train --recipe tiny --data scans --image-size 8 {annotation} --dry-run")
    assert "--crops" not in capsys.readouterr().err


def test_crops_work_in_latents_and_for_text_to_image(job):
    base = pipelines.text_to_image("base")
    data = job.replace("--recipe tiny", "").replace("--image-size 8", "--image-size 16 --largest-side 24")
    succeed(f"{data} --crops --steps 1 --vae {base}/vae --recipe tiny --out latent")
    succeed(f"{data} --crops --steps 1 --from {base} --lora-rank 2 --instance-prompt moss --sample-steps 2 --out text")
    succeed("sample latent --width 24 --height 16 --seamless --steps 2 --out drawn")
    succeed("sample text --prompt moss --width 16 --height 24 --seamless --steps 2 --out drawn")
    assert [pixels(path).shape[:2] for path in sorted(Path("drawn").glob("*.png"))] == [(16, 24), (24, 16)]
