"""Passes over 12-megapixel JPEGs, beside denoising-diffusion-pytorch's Dataset, and the wait for data in a step.

    python -m benchmarks.decoding

Parsing a JPEG takes time in proportion to its bytes, at any output size, so it tries several qualities.
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from denoising_diffusion_pytorch.denoising_diffusion_pytorch import Dataset
from PIL import Image
from torch.utils.data import DataLoader

from benchmarks.common import new_parser, seconds_in_steps, trainer_for
from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.core.batch import Batch
from ddpm_trainer.core.cpu import usable_cores
from ddpm_trainer.data.dataset import DataReader
from ddpm_trainer.data.stream import TrainingStream

_SIDE = 64
_BATCH_SIZE = 32
_OUR_LATER_PASSES = 100  # one is too short to time

# Each photo is another crop of one scene, which is larger than a photo by these margins.
_MARGIN_ACROSS = 64
_MARGIN_DOWN = 72
_OCTAVES = (2, 16, 128)  # each is a grid of random colours, with 4 times this many across and 3 times down
_GRAIN = 5  # a standard deviation, in levels of 0..255


class Rates(NamedTuple):
    """Images a second."""

    first_pass: float
    later_passes: float


def draw_scene(width: int, height: int) -> np.ndarray:
    """Return pixels with detail at every scale and some grain, so that the files are as large as a phone's."""
    random = np.random.default_rng(0)
    grids = [Image.fromarray(random.integers(0, 256, (3 * octave, 4 * octave, 3), np.uint8)) for octave in _OCTAVES]
    layers = [np.asarray(grid.resize((width, height), Image.Resampling.BICUBIC), np.float32) for grid in grids]
    grain = random.normal(0, _GRAIN, (height, width, 1))
    return (np.mean(layers, axis=0) + grain).clip(0, 255).astype(np.uint8)


def write_photos(folder: Path, count: int, width: int, quality: int) -> None:
    height = width * 3 // 4
    scene = draw_scene(width + _MARGIN_ACROSS, height + _MARGIN_DOWN)
    folder.mkdir(exist_ok=True)
    for index in range(count):
        top, left = divmod(index, _MARGIN_ACROSS)
        photo = Image.fromarray(scene[top : top + height, left : left + width])
        photo.save(folder / f"{index}.jpg", quality=quality)
    megabytes = (folder / "0.jpg").stat().st_size / 1e6
    print(f"{count} of {width}x{height} at quality {quality}, {megabytes:.1f} MB each")


def time_theirs(photos: Path) -> Rates:
    """Time their dataset with a worker for each core, as their Trainer loads it."""
    loader = DataLoader(Dataset(str(photos), _SIDE), _BATCH_SIZE, shuffle=True, num_workers=usable_cores())

    def one_pass() -> float:
        began = time.perf_counter()
        count = sum(len(batch) for batch in loader)
        return count / (time.perf_counter() - began)

    return Rates(first_pass=one_pass(), later_passes=one_pass())


def time_ours(photos: Path, cache: Path) -> Rates:
    """Time our stream. Its first pass includes the decoding of every photo into the cache."""
    reading = ReadingOptions(data=str(photos), image_size=(_SIDE, _SIDE), cache_dir=str(cache))
    began = time.perf_counter()
    stream = DataReader(warn=print).dataset(reading, UsageOptions(flip=True, held_out=0)).stream
    steps_in_a_pass = len(stream) // _BATCH_SIZE

    def read_passes(passes: range) -> int:
        steps = range(passes.start * steps_in_a_pass + 1, passes.stop * steps_in_a_pass + 1)
        for step in steps:
            stream.batch_at(0, step, range(_BATCH_SIZE), _BATCH_SIZE, torch.device("cpu"))
        return len(steps) * _BATCH_SIZE

    first_pass = read_passes(range(1)) / (time.perf_counter() - began)
    began = time.perf_counter()
    later_passes = read_passes(range(1, 1 + _OUR_LATER_PASSES)) / (time.perf_counter() - began)
    return Rates(first_pass, later_passes)


def compare(photos: Path, cache: Path) -> None:
    their_rates = time_theirs(photos)
    our_rates = time_ours(photos, cache)
    for name, ours, theirs in zip(("first pass", "later passes"), our_rates, their_rates, strict=True):
        print(f"{name}: ours {ours:,.1f} images/s, theirs {theirs:.1f}: {ours / theirs:,.1f} times as fast")


def share_of_a_step(photos: Path, cache: Path, out: Path, steps: int) -> None:
    """Time each batch that the default job reads from its stream."""
    waits: list[float] = []
    batch_at = TrainingStream.batch_at

    def timed_batch_at(*arguments: Any) -> Batch:
        began = time.perf_counter()
        batch = batch_at(*arguments)
        waits.append(time.perf_counter() - began)
        return batch

    places = {"data": str(photos), "cache_dir": str(cache), "out": str(out)}
    trainer = trainer_for(places | {"steps": steps, "flip": True, "num_samples": 0})
    with mock.patch.object(TrainingStream, "batch_at", timed_batch_at):
        trainer.train()
    wait = statistics.mean(waits)
    share = sum(waits) / seconds_in_steps(trainer)
    print(f"waiting for data, over {len(waits)} batches: {1e3 * wait:.2f} ms, {share:.2%} of a default step")


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--photos", type=int, default=128)
    parser.add_argument("--width", type=int, default=4032, help="of a photo, whose sides are as 4 to 3")
    parser.add_argument("--qualities", type=int, nargs="+", default=[90, 85, 75])
    parser.add_argument("--steps", type=int, default=30, help="of the default job, on the photos of the last quality")
    flags = parser.parse_args(arguments)
    most_photos = _MARGIN_ACROSS * _MARGIN_DOWN
    if flags.photos % _BATCH_SIZE or not 0 < flags.photos <= most_photos:
        parser.error(f"--photos must be a multiple of the batch size, {_BATCH_SIZE}, up to {most_photos}.")
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        for quality in flags.qualities:
            write_photos(work / "photos", flags.photos, flags.width, quality)
            compare(work / "photos", work / "cache")
        share_of_a_step(work / "photos", work / "cache", work / "run", flags.steps)


if __name__ == "__main__":
    main()
