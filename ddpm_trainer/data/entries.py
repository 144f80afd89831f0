"""What every kind of source comes down to."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

HELD_OUT_SPLITS = ("test", "val", "valid", "validation", "t10k")

IMAGE_SUFFIXES = frozenset(
    [
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".mpo",
        ".png",
        ".apng",
        ".webp",
        ".avif",
        ".gif",
        ".bmp",
        ".tif",
        ".tiff",
        ".heic",
        ".heif",
        ".hif",
        ".jp2",
        ".j2k",
        ".ppm",
        ".pgm",
        ".pbm",
        ".pnm",
        ".tga",
        ".ico",
        ".psd",
        ".qoi",
        ".pcx",
        ".dds",
    ]
)
# Most raw files begin like a TIFF, and would be read as their thumbnail.
UNSUPPORTED_SUFFIXES = frozenset(
    [".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2", ".jxl", ".svg", ".eps", ".exr", ".hdr", ".xcf"]
)


class Unusable(Exception):
    """The reason why one file is skipped."""


class Entry(NamedTuple):
    name: str
    content: Path | bytes | np.ndarray | Unusable
    """An array is uint8 [height, width, channels]."""
    label: str | None = None
    caption: str = ""
    held_out: bool = False
    expected: bool = True
    """If it is not expected to be an image, it is no fault that it is none."""


@dataclass
class Container:
    """A folder's loose files, or one container."""

    count: int
    entries: Callable[[], Iterator[Entry]]
    class_order: Sequence[str] = ()


@dataclass
class Findings:
    skipped: list[tuple[str, str]] = field(default_factory=list)
    """Names and reasons. These are faults, which --strict refuses."""
    ignored: list[str] = field(default_factory=list)
    """Files that are not images and do not claim to be."""
    notes: list[str] = field(default_factory=list)


class Columns(NamedTuple):
    label: str | None = None
    caption: str | None = None


def suffix_of(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    return f".{suffix.lower()}" if dot and "/" not in suffix else ""


def names_a_held_out_split(name: str) -> bool:
    """As in test/0.parquet, data/validation-00000-of-00001.parquet and t10k-images-idx3-ubyte."""
    words = [word for part in PurePosixPath(name.lower()).parts for word in part.replace("_", "-").split("-")]
    return any(word.partition(".")[0] in HELD_OUT_SPLITS for word in words)
