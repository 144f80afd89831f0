"""The race's images: any photographs, or a small set from Debian's dataset-fashion-mnist or mate-backgrounds."""

import gzip
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from torch import Tensor

from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.data.dataset import DataReader

FASHION = Path("/usr/share/datasets/fashion-mnist")
PHOTOGRAPHS = Path("/usr/share/backgrounds/mate/nature")

_FASHION_SHAPE = (28, 28, 1)
_IDX_IMAGES_HEADER = 16  # bytes
_IDX_LABELS_HEADER = 8

_PHOTOGRAPH_SIZE = (256, 168)
_TILE_SIDE = 32
_TILE_STRIDE = 8
_HELD_OUT_TILES = 1000


@dataclass(frozen=True)
class Split:
    """Some labelled images."""

    pixels: np.ndarray
    """uint8 [n, height, width, channels]"""
    labels: np.ndarray


@dataclass(frozen=True)
class OwnImages:
    """In place of a set's name: anything that --data takes, as colour squares of this side."""

    path: Path
    side: int

    def __str__(self) -> str:
        return f"{self.path.stem}-{self.side}"

    @property
    def reading(self) -> ReadingOptions:
        """As for the stored results: the set is known by its files, and its test split stays whole, twins and all."""
        size = (self.side, self.side)
        return ReadingOptions(data=str(self.path), image_size=size, splits_by_file=True)


ImageSet = str | OwnImages
"""A string names one of the small sets."""


@cache
def open_set(name: ImageSet) -> tuple[Split, Split]:
    """Return the images to train on, and the held-out ones."""
    if isinstance(name, OwnImages):
        return _own(name)
    return {"fashion": _fashion, "tiles": _tiles}[name]()


def _own(images: OwnImages) -> tuple[Split, Split]:
    dataset = DataReader(print).dataset(images.reading.but(channels=3), UsageOptions())
    store, training = dataset.training.store, dataset.training.rows
    held_out = dataset.held_out.rows if dataset.held_out else training[:0]
    return Split(store.pixels[training], store.labels[training]), Split(store.pixels[held_out], store.labels[held_out])


def _fashion() -> tuple[Split, Split]:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=header).copy()

    def split(part: str) -> Split:
        pixels = read(f"{part}-images-idx3-ubyte.gz", _IDX_IMAGES_HEADER)
        labels = read(f"{part}-labels-idx1-ubyte.gz", _IDX_LABELS_HEADER)
        return Split(pixels.reshape(-1, *_FASHION_SHAPE), labels)

    return split("train"), split("t10k")


def _tiles() -> tuple[Split, Split]:
    """Return colour tiles of 32x32, each labelled by its photograph. They overlap, even across the split."""
    parts = []
    for path in sorted(PHOTOGRAPHS.glob("*.jpg")):
        photograph = np.array(Image.open(path).convert("RGB").resize(_PHOTOGRAPH_SIZE, Image.Resampling.LANCZOS))
        windows = sliding_window_view(photograph, (_TILE_SIDE, _TILE_SIDE), axis=(0, 1))
        parts.append(rearrange(windows[::_TILE_STRIDE, ::_TILE_STRIDE], "y x c h w -> (y x) h w c"))
    pixels = np.concatenate(parts)
    labels = np.arange(len(parts)).repeat(len(parts[0]))
    held_out, training = np.split(np.random.default_rng(0).permutation(len(pixels)), [_HELD_OUT_TILES])
    return Split(pixels[training], labels[training]), Split(pixels[held_out], labels[held_out])


def as_folder(name: ImageSet, work: Path) -> Path:
    """Return a folder of the training images as PNG files."""
    folder = work / "sets" / str(name)
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        for number, pixels in enumerate(open_set(name)[0].pixels):
            Image.fromarray(pixels.squeeze()).save(partial / f"{number}.png")
        partial.rename(folder)
    return folder


def as_our_data(name: ImageSet, work: Path) -> Path:
    """Return the --data of a set. We read photographs as they are, and Fashion-MNIST from its own files."""
    if isinstance(name, OwnImages):
        return name.path
    return FASHION if name == "fashion" else as_folder(name, work)


def to_floats(pixels: np.ndarray) -> Tensor:
    """Return stored pixels as [n, channels, height, width] in 0..1."""
    return rearrange(torch.tensor(pixels), "n h w c -> n c h w").contiguous() / 255


def to_bytes(images: Tensor) -> np.ndarray:
    return rearrange((255 * images.cpu().clamp(0, 1)).round().byte(), "n c h w -> n h w c").numpy()
