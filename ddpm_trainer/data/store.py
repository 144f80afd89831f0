"""Decoded images on disk: one array of pixels to map, and a small index beside it.

A store is a folder of these files, and of any further columns (columns.py):

    pixels        uint8 or uint16 [n, height, width, channels]
    index         int64 [n, 9], with the columns of `INDEX_COLUMNS`
    captions      UTF-8, end to end; the index says where each ends
    names         one JSON string to a line
    input_names   the same, for the input that a table names for each image; empty if none does
    group_cells   the same, for each image's cell in the column of --group-by; empty without that flag
    wholes        the same for each image, at its own size, end to end; empty without crops or buckets
    summary.json  the count, the shape, the depth, the classes, the ranges of values and the findings
"""

import copy
import hashlib
import json
from contextlib import suppress
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any, Self

import numpy as np

from ddpm_trainer.config.data import OwnForm, shown_channels
from ddpm_trainer.core.files import atomic_write
from ddpm_trainer.data.entries import Findings
from ddpm_trainer.data.images.value_ranges import Range
from ddpm_trainer.errors import TrainerError

INDEX_COLUMNS = (
    "file_digest", "pixel_digest", "label", "held_out", "height", "width", "caption_end", "whole_height", "whole_width"
)  # fmt: skip

_CHECKSUMS = "checksums.json"


class Store:
    """The decoded images of one source, with their labels and captions.

    Everything large is mapped read-only, so the processes of a machine share one copy.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        summary = json.loads((folder / "summary.json").read_bytes())
        self.classes: list[str] = summary["classes"]
        self.findings = Findings(**summary["findings"])
        self.value_ranges: dict[str, Range] = {kind: tuple(ends) for kind, ends in summary["value_ranges"].items()}
        """Black and white, for each kind of value that had to be scaled."""
        self.bits: int = summary["bits"]
        self.bands: bool = summary["bands"]
        self.own_form = summary["own_form"] and OwnForm(**summary["own_form"])
        dtype = np.dtype(f"uint{self.bits}").type
        self.values = map_file(folder / "pixels", dtype).reshape(summary["count"], *summary["shape"])
        """uint8 or uint16 [n, height, width, channels]: all that a model is trained on."""
        self.pixels = self.shown(self.values)
        """uint8 [n, height, width, 1, 3 or 4]: the images as pictures, for all that shows, compares or scores them."""
        index = map_file(folder / "index", np.int64).reshape(summary["count"], len(INDEX_COLUMNS))
        # Each is [n]. A label is a place in `classes`, or -1. The heights and widths are those before resizing.
        self.labels, self.held_out, self.heights, self.widths, self._caption_ends = index.T[2:-2]
        self.file_digests, self.pixel_digests = index.T[:2]
        self.digests = self.pixel_digests
        """[n]: the number by which a run knows each image, which decides its place in the order. See manifest.py."""
        self.twins = self.groups = self.digests
        """[n]: a label that near duplicates share, and one that the images of a group share. See groups.py."""
        self.whole_sizes = index[:, -2:]
        """[n, 2]: the height and width of each image as it is kept whole, or zeros."""
        self._whole_ends = np.cumsum(self.whole_sizes.prod(axis=1) * self.channels)
        self._wholes = map_file(folder / "wholes", dtype).reshape(self._whole_ends[-1:].sum())  # fails if it is cut
        self._input_names = map_file(folder / "input_names", np.uint8)
        self._captions = map_file(folder / "captions", np.uint8)
        self._group_cells = map_file(folder / "group_cells", np.uint8)
        self.encoded_names = map_file(folder / "names", np.uint8)

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def channels(self) -> int:
        """Those of the images themselves, without any that are joined to them."""
        return self.values.shape[3]

    @property
    def has_partners(self) -> np.ndarray:
        """[n]: whether each image has all that is joined to the store. See views.py."""
        return np.ones(len(self), bool)

    @property
    def partner_digests(self) -> np.ndarray:
        """[n]: a hash of that, or zeros."""
        return np.zeros(len(self), np.int64)

    def shown(self, values: np.ndarray) -> np.ndarray:
        """Return a view of some of `values`, as `pixels` has them."""
        channels = shown_channels(self.channels, bands=self.bands)
        return high_bytes(values if channels == values.shape[-1] else values[..., :channels])

    def known_as(self, digests: np.ndarray, twins: np.ndarray, groups: np.ndarray) -> Self:
        """Return this store with other digests and labels."""
        store = copy.copy(self)
        store.digests, store.twins, store.groups = digests, twins, groups
        return store

    def caption(self, row: int) -> str:
        """Return one image's caption, or "" if it has none."""
        if not len(self._captions):
            return ""
        begin = self._caption_ends[row - 1] if row else 0
        end = self._caption_ends[row]
        return self._captions[begin:end].tobytes().decode()

    def whole(self, row: int) -> np.ndarray:
        """Return all of one image, as `values` has it. Only what is then used is read from the disk."""
        begin = self._whole_ends[row - 1] if row else 0
        return self._wholes[begin : self._whole_ends[row]].reshape(*self.whole_sizes[row], -1)

    def crop(self, row: int, window: tuple[slice, slice]) -> np.ndarray:
        return self.whole(row)[window]

    def scales(self, fit: str) -> np.ndarray:
        """Return the factor by which each image was resized."""
        height, width = self.pixels.shape[1:3]
        scales = (np.maximum if fit == "crop" else np.minimum)(height / self.heights, width / self.widths)
        return scales.clip(max=1) if fit == "centre" else scales

    def names(self) -> list[str]:
        """Return the name that each image has in its source."""
        return _strings(self.encoded_names)

    def input_names(self) -> list[str]:
        """Return the name of each image's input: what a table says, or else its own."""
        return _strings(self._input_names) or self.names()

    def group_cells(self) -> list[str]:
        """Return what a table says of each image in the column of --group-by, or ""."""
        return _strings(self._group_cells)


def high_bytes(pixels: np.ndarray) -> np.ndarray:
    """Return a view of uint16 pixels at 8 bits. Those of uint8 are as they were."""
    return pixels if pixels.itemsize == 1 else pixels[..., None].view(np.uint8)[..., int(np.little_endian)]


def _strings(lines: np.ndarray) -> list[str]:
    return [json.loads(line) for line in lines.tobytes().splitlines()]


def map_file(path: Path, dtype: type) -> np.ndarray:
    """Map a file read-only as a flat array, which gives an error if the file is cut short in mid-run.

    Reading a plain map past the end of its file kills the process with SIGBUS, which Python cannot catch.
    """
    if not path.stat().st_size:  # an empty file cannot be mapped
        return np.empty(0, dtype)
    with path.open("rb") as file:
        content = mmap(file.fileno(), 0, access=ACCESS_READ)
    array = np.frombuffer(content, dtype, len(content) // np.dtype(dtype).itemsize).view(_Mapped)
    array.source = path, content
    return array


class _Mapped(np.ndarray):
    """An array that looks at its file's size whenever it is indexed. So do its views; copies are plain arrays."""

    source: tuple[Path, mmap] | None

    def __array_finalize__(self, parent: Any) -> None:
        self.source = getattr(parent, "source", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:  # noqa: FBT001, FBT002
        return np.asarray(array) if array.ndim else array[()]

    def __getitem__(self, key: Any) -> Any:
        if self.source:
            _refuse_if_cut(*self.source)
        part = super().__getitem__(key)
        return np.asarray(part) if isinstance(part, _Mapped) and not np.may_share_memory(part, self) else part


def _refuse_if_cut(path: Path, content: mmap) -> None:
    with suppress(OSError):  # as when another machine has deleted it from a network disk
        if content.size() >= len(content):
            return
    raise TrainerError(
        f"The cache file {path} was cut short while in use. The same command builds it again and goes on."
    )


def write_checksums(folder: Path) -> None:
    """Note the time and the hash of each file, since one that is written over would train a run on other pixels."""
    noted = {path.name: (path.stat().st_mtime_ns, _hash_of(path)) for path in folder.iterdir()}
    with atomic_write(folder / _CHECKSUMS) as file:
        file.write(json.dumps(noted).encode())


def is_as_written(folder: Path) -> bool:
    """Return whether those files are unchanged. Only one with another time is read, so this is quick at any size."""
    noted = json.loads((folder / _CHECKSUMS).read_bytes())
    return all(
        (folder / name).stat().st_mtime_ns == time or _hash_of(folder / name) == digest
        for name, (time, digest) in noted.items()
    )


def _hash_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
