"""The race's two sets of images, both from Debian packages: dataset-fashion-mnist and mate-backgrounds."""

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

FASHION = Path("/usr/share/datasets/fashion-mnist")
PHOTOGRAPHS = Path("/usr/share/backgrounds/mate/nature")


@dataclass(frozen=True)
class Split:
    pixels: np.ndarray
    """uint8 [n, height, width, channels]"""
    labels: np.ndarray


@cache
def open_set(name: str) -> tuple[Split, Split]:
    """The images to train on, and the held-out ones."""
    return {"fashion": _fashion, "tiles": _tiles}[name]()


def _fashion() -> tuple[Split, Split]:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=header).copy()

    training, held_out = (
        Split(read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1), read(f"{part}-labels-idx1-ubyte.gz", 8))
        for part in ("train", "t10k")
    )
    return training, held_out


def _tiles() -> tuple[Split, Split]:
    """Colour tiles of 32x32, each labelled by its photograph. They overlap, held-out ones with the others too."""
    parts = []
    for path in sorted(PHOTOGRAPHS.glob("*.jpg")):
        photograph = np.array(Image.open(path).convert("RGB").resize((256, 168), Image.Resampling.LANCZOS))
        parts.append(rearrange(sliding_window_view(photograph, (32, 32), (0, 1))[::8, ::8], "y x c h w -> (y x) h w c"))
    pixels, labels = np.concatenate(parts), np.arange(len(parts)).repeat(len(parts[0]))
    held_out, training = np.split(np.random.default_rng(0).permutation(len(pixels)), [1000])
    return Split(pixels[training], labels[training]), Split(pixels[held_out], labels[held_out])


def as_folder(name: str, work: Path) -> Path:
    """The training images as PNG files."""
    folder = work / "sets" / name
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        for number, pixels in enumerate(open_set(name)[0].pixels):
            Image.fromarray(pixels.squeeze()).save(partial / f"{number}.png")
        partial.rename(folder)
    return folder


def to_floats(pixels: np.ndarray) -> Tensor:
    """[n, channels, height, width] in 0..1."""
    return rearrange(torch.tensor(pixels), "n h w c -> n c h w").contiguous() / 255


def to_bytes(images: Tensor) -> np.ndarray:
    return rearrange((255 * images.cpu().clamp(0, 1)).round().byte(), "n c h w -> n h w c").numpy()
