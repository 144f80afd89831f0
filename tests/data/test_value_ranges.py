"""Values of over 8 bits get one range for the whole set."""

import numpy as np
import pytest

from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.data.dataset import DataReader
from tests.data.layouts import Reading, encoded, npy, npz, ramp, write


def files(kind, *ramps):
    encode = (lambda values: npy(values[..., None])) if kind == "npy" else (lambda values: encoded(values, kind))
    return {f"{number}.{kind}": encode(values) for number, values in enumerate(ramps)}


def ends(store):
    return [(int(image.min()), int(image.max())) for image in store.pixels]


@pytest.mark.parametrize(
    ("kind", "dtype", "low", "high"),
    [
        ("npy", np.float64, -1000, 3000),
        ("npy", np.int16, -1000, 3000),
        ("npy", np.uint16, 30_000, 34_000),
        ("png", np.uint16, 0, 4000),
        ("tiff", np.uint16, 0, 1000),
        ("tiff", np.float32, -1000, 3000),
        ("tiff", np.int32, -1000, 3000),
    ],
)
def test_a_set_that_uses_little_of_its_range_is_stretched_as_a_whole(kind, dtype, low, high):
    read = Reading(write("", files(kind, ramp(low, high, dtype), ramp(low, low + (high - low) / 5, dtype))))
    assert ends(read.store) == [(0, 255), (0, 51)]
    assert f"from {low} to {high}" in read.notes and "--value-range" in read.notes


@pytest.mark.parametrize("kind", ["npy", "tiff"])
def test_a_dark_file_among_bright_ones_stays_dark(kind):
    ramps = [ramp(0, high, np.float32) for high in (255, 1, 5)]
    assert ends(Reading(write("", files(kind, *ramps))).store) == [(0, 255), (0, 1), (0, 5)]


@pytest.mark.parametrize("kind", ["npy", "tiff"])
def test_a_given_range_is_a_window(kind):
    write("", files(kind, ramp(-3, 3, np.float32), ramp(-1, 0, np.float32)))
    assert not Reading().names and "--value-range" in Reading().faults
    assert ends(Reading(value_range="-1,4").store) == [(0, 204), (0, 51)]


@pytest.mark.parametrize("key", ["latents", "arr_0"])
def test_latents_are_refused(key, refused):
    write("", {"a.npz": npz(**{key: np.random.default_rng(0).normal(0, 6, (4, 16, 16))})})
    assert "No usable image" in refused("train --data data --dry-run")


def test_separate_validation_images_share_the_range_of_the_training_set():
    write("", files("png", ramp(0, 4000, np.uint16)))
    write("", files("png", ramp(0, 800, np.uint16).swapaxes(-1, -2)), "other")
    data = DataReader(print).dataset(ReadingOptions(data="data"), UsageOptions(val_data="other"))
    assert ends(data.held_out.store) == [(0, 51)]


def test_a_set_that_is_nearly_black_is_named():
    assert "nearly black" in Reading(write("", files("png", ramp(0, 9, np.uint8)))).notes


@pytest.mark.parametrize(
    "flag", ["--value-range 5", "--value-range 3,3", "--text-encoding klingon", "--text-encoding hex"]
)
def test_a_bad_value_is_refused_by_name(flag, refused):
    assert f"Bad {flag.split()[0]}" in refused(f"check-data data {flag}")
