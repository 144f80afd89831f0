"""Passes over 12-megapixel JPEGs, beside denoising-diffusion-pytorch's Dataset, and the wait for data in a step.

python benchmarks/decoding.py
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from denoising_diffusion_pytorch.denoising_diffusion_pytorch import Dataset
from PIL import Image
from torch.utils.data import DataLoader

from ddpm_trainer.commands.train import assemble
from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.core.cpu import usable_cores
from ddpm_trainer.data.dataset import open_dataset
from ddpm_trainer.data.stream import TrainingStream

PHOTOS, SIDE, BATCH = 128, 64, 32
QUALITIES = (90, 85, 75)  # parsing a JPEG takes time in proportion to its bytes, at any output size


def write_photos(folder: Path, quality: int) -> None:
    """Detail at every scale and some grain, so that the files are as large as a phone's."""
    random = np.random.default_rng(0)
    octaves = [Image.fromarray(random.integers(0, 256, (3 * n, 4 * n, 3), np.uint8)) for n in (2, 16, 128)]
    scene = sum(np.asarray(each.resize((4096, 3096), Image.Resampling.BICUBIC), np.float32) for each in octaves) / 3
    scene = (scene + random.normal(0, 5, (3096, 4096, 1))).clip(0, 255).astype(np.uint8)
    for index in range(PHOTOS):
        top, left = divmod(index, 64)
        Image.fromarray(scene[top : top + 3024, left : left + 4032]).save(folder / f"{index}.jpg", quality=quality)
    print(f"{PHOTOS} of 4032x3024 at quality {quality}, {(folder / '0.jpg').stat().st_size / 1e6:.1f} MB each")


def images_per_second(work: Callable[[], object], passes: int = 1) -> float:
    began = time.perf_counter()
    work()
    return passes * PHOTOS / (time.perf_counter() - began)


def compare(photos: Path, cache: Path) -> None:
    # Their Trainer gives the loader one worker for each core.
    theirs = DataLoader(Dataset(str(photos), SIDE), BATCH, shuffle=True, num_workers=usable_cores())
    their_first, their_later = (images_per_second(lambda: list(theirs)) for _ in range(2))

    streams = []
    reading = ReadingOptions(data=str(photos), image_size=(SIDE, SIDE), cache_dir=str(cache))

    def ours(first_step: int, passes: int) -> None:
        streams[:] = streams or [open_dataset(reading, UsageOptions(flip=True), False, True, print).stream]
        for step in range(first_step, first_step + passes * PHOTOS // BATCH):
            streams[0].batch_at(0, step, range(BATCH), BATCH, torch.device("cpu"))

    first, later = images_per_second(lambda: ours(1, 1)), images_per_second(lambda: ours(5, 100), 100)
    for name, our, their in (("first pass", first, their_first), ("later passes", later, their_later)):
        print(f"{name}: ours {our:,.1f} images/s, theirs {their:.1f}: {our / their:,.1f} times as fast")


def share_of_a_step(photos: Path, work: Path) -> None:
    waited, batch_at = [], TrainingStream.batch_at

    def timed(*arguments):  # type: ignore[no-untyped-def]
        began = time.perf_counter()
        batch = batch_at(*arguments)
        waited.append(time.perf_counter() - began)
        return batch

    TrainingStream.batch_at = timed  # type: ignore[method-assign, assignment]
    places = {"data": str(photos), "cache_dir": str(work / "cache"), "out": str(work / "run")}
    assemble([places | {"steps": 30, "flip": True, "num_samples": 0}]).train()
    seconds = torch.load(work / "run/model-1.pt", weights_only=True)["run"]["seconds"]
    print(f"waiting for data: {1000 * np.mean(waited):.2f} ms, {sum(waited) / seconds:.2%} of a default step")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        work, photos = Path(name), Path(name) / "photos"
        photos.mkdir()
        for quality in QUALITIES:
            write_photos(photos, quality)
            compare(photos, work / "cache")
        share_of_a_step(photos, work)
