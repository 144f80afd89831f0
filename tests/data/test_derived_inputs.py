"""Crops at a photograph's own resolution, and the inputs that are derived from them."""

import numpy as np
import pytest
import torch
from PIL import Image

from ddpm_trainer import TrainerError
from ddpm_trainer.core.images import to_bytes
from ddpm_trainer.data.derived_inputs import random_holes
from tests.data.test_pairs import read, save
from tests.helpers import noise_picture

CPU = torch.device("cpu")


def batch_of(dataset, positions=range(8)):
    return dataset.stream.batch_at(0, 1, positions, 8, CPU)


def picture(images):
    return Image.fromarray(to_bytes(images[0]).permute(1, 2, 0).numpy())


def test_crops_are_the_photographs_own_pixels_from_every_place_and_decode_nothing_again(monkeypatch):
    down, across = np.mgrid[:11, :13]
    save(Image.fromarray(np.stack([down, across, down + 100], axis=2).astype(np.uint8)), "photos/a.png")
    read(data="photos", condition="grayscale", image_size=8)
    monkeypatch.setattr("ddpm_trainer.data.cache.write_store", None)
    stream = read(data="photos", condition="grayscale", image_size=8).stream
    crops = to_bytes(stream.batch_at(0, 1, range(400), 400, CPU).images).int()
    assert {tuple(corner) for corner in crops[:, :2, 0, 0].tolist()} == {(y, x) for y in range(4) for x in range(6)}
    assert (crops[:, 0].diff(dim=1) == 1).all()
    assert (crops[:, 1].diff(dim=2) == 1).all()


def test_large_photographs_shrink_to_the_largest_side_and_small_ones_grow_to_a_crop():
    save(noise_picture(0, (30, 60)), "photos/large.png")
    save(noise_picture(1, (4, 6)), "photos/small.png")
    said = []
    store = read(said.append, data="photos", condition="mask", image_size=8, largest_side=20).training.store
    assert [store.whole(row).shape for row in range(2)] == [(10, 20, 3), (8, 12, 3)]
    assert "smaller than a crop" in said[0]


def test_a_small_input_is_what_pillow_would_give_and_a_grey_one_too():
    smooth = noise_picture(0, (12, 12)).resize((48, 48), Image.Resampling.BILINEAR)
    save(smooth, "photos/a.png")
    batch = batch_of(read(data="photos", condition="downscale:4", image_size=32))
    expected = picture(batch.images).resize((8, 8)).resize((32, 32))
    assert np.abs(np.asarray(picture(batch.condition.input_images), int) - expected).max() <= 2

    batch = batch_of(read(data="photos", condition="grayscale", image_size=32))
    grey = to_bytes(batch.condition.input_images)[0, 0].int().numpy()
    assert np.abs(grey - picture(batch.images).convert("L")).max() <= 1


@pytest.mark.parametrize("flags", [{"condition": "mask"}, {"condition": "downscale:2", "degrade": True}])
def test_random_inputs_differ_by_example_and_not_by_how_a_step_is_split(flags):
    save(noise_picture(0, (16, 16)), "photos/a.png")
    dataset = read(data="photos", **flags)
    whole, part = (batch_of(dataset, positions).condition.input_images for positions in (range(8), range(3, 5)))
    assert torch.equal(whole[3:5], part)
    assert len(whole.unique(dim=0)) == 8


def test_damage_moves_an_input_a_little_and_not_a_lot():
    save(noise_picture(0, (8, 8)).resize((64, 64), Image.Resampling.BICUBIC), "photos/a.png")
    clean, damaged = (
        batch_of(read(data="photos", condition="downscale:2", degrade=degrade)).condition.input_images
        for degrade in (False, True)
    )
    assert 0.02 < (clean - damaged).abs().mean() < 0.15


def test_holes_reach_every_pixel_and_hide_what_is_under_them():
    holes = random_holes(torch.arange(300), 24, 40).float()
    assert holes.mean(0).min() > 0
    assert 0.1 < holes.mean() < 0.35
    save(noise_picture(0, (16, 16)), "photos/a.png")
    batch = batch_of(read(data="photos", condition="mask"))
    assert torch.equal(batch.condition.input_images, batch.images * batch.condition.input_known)


def test_the_default_size_is_one_that_the_factor_divides():
    save(noise_picture(0, (70, 80)), "photos/a.png")
    assert read(data="photos", condition="downscale:3").spec.reading.image_size == (63, 63)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"condition": "downscale:3", "image_size": 8}, "that 3 divides"),
        ({"condition": "downscale:99"}, "from 2 to 16"),
        ({"condition": "maps"}, "--condition-data"),
        ({"condition": "mask", "condition_data": "photos"}, "only one of"),
        ({"condition_data": "photos"}, "other images than --data"),
        ({"condition": "grayscale", "channels": 1}, "3 channels"),
        ({"condition": "mask", "degrade": True}, "--degrade needs"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(flags, cause):
    save(noise_picture(0), "photos/a.png")
    with pytest.raises(TrainerError, match=cause):
        read(data="photos", **flags)
