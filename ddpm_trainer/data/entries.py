"""The types that every kind of source comes down to: containers of entries, and findings about them."""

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
    """One file or row that may be an image, not yet decoded, with its label and caption."""

    name: str
    content: Path | bytes | np.ndarray | Unusable
    """A file, its bytes, uint8 [height, width, channels], or the reason why it cannot be read."""
    label: str | None = None
    caption: str = ""
    held_out: bool = False
    expected: bool = True
    """Whether it claims to be an image. If not, it is no fault that it is none."""


@dataclass
class Container:
    """The entries of one archive, array or table, or of a folder's loose files."""

    count: int
    entries: Callable[[], Iterator[Entry]]
    """Reads them from the start, each time that it is called."""
    class_order: Sequence[str] = ()
    """The names of the classes in the source's own order, if it has one."""


@dataclass
class Findings:
    """What there is to tell the user about the data, gathered while reading it."""

    skipped: list[tuple[str, str]] = field(default_factory=list)
    """Names and reasons. These are faults, which --strict refuses."""
    ignored: list[str] = field(default_factory=list)
    """Files that are not images and do not claim to be."""
    notes: list[str] = field(default_factory=list)


class Columns(NamedTuple):
    """The columns that the user chose. The repr is hashed into the names of cached stores."""

    label: str | None = None
    caption: str | None = None


def count_entries(containers: Sequence[Container]) -> int:
    return sum(container.count for container in containers)


def all_entries(containers: Sequence[Container]) -> Iterator[Entry]:
    for container in containers:
        yield from container.entries()


def suffix_of(name: str) -> str:
    """Return the last suffix in lower case, with its dot, or "" if there is none."""
    _, dot, suffix = name.rpartition(".")
    return f".{suffix.lower()}" if dot and "/" not in suffix else ""


def names_a_held_out_split(name: str) -> bool:
    """Return whether a word of the path is the name of a held-out split.

    It is in test/0.parquet, data/validation-00000-of-00001.parquet and t10k-images-idx3-ubyte.
    """
    for segment in PurePosixPath(name.lower()).parts:
        words = segment.replace("_", "-").split("-")
        if any(word.partition(".")[0] in HELD_OUT_SPLITS for word in words):
            return True
    return False
