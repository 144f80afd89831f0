"""A store's images by aspect-ratio bucket."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ddpm_trainer.data.images.bucket_sizes import Size
from ddpm_trainer.data.store import Store
from ddpm_trainer.data.stream import Examples

NOTICEABLY_ENLARGED = 1.005
"""The factor of resizing above which an image is reported."""


class Bucket(Store):
    """The rows of a store that are kept at one size, as a store of that size. Nothing is copied."""

    def __init__(self, store: Store, size: Size) -> None:
        self.rows_in_store = rows = np.flatnonzero((store.whole_sizes == size).all(axis=1))
        self._store = store
        self.folder, self.classes, self.findings = store.folder, store.classes, store.findings
        self.digests, self.labels, self.held_out = store.digests[rows], store.labels[rows], store.held_out[rows]
        self.twins, self.groups = store.twins[rows], store.groups[rows]
        self.heights, self.widths = store.heights[rows], store.widths[rows]
        self.pixels: Any = _Pixels(store, rows, size)

    def caption(self, row: int) -> str:
        return self._store.caption(self.rows_in_store[row])

    def names(self) -> list[str]:
        names = self._store.names()
        return [names[row] for row in self.rows_in_store]


class _Pixels:
    """Reads as uint8 [n, height, width, channels] does, from images that do not lie side by side on the disk."""

    def __init__(self, store: Store, rows: np.ndarray, size: Size) -> None:
        self._store = store
        self._rows = rows
        self.shape = (len(rows), *size, store.pixels.shape[3])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, chosen: np.ndarray | slice) -> np.ndarray:
        return np.stack([self._store.whole(row) for row in self._rows[chosen]])


def buckets_of(store: Store) -> list[Bucket]:
    """Return the buckets that have an image, from the widest to the tallest."""
    sizes = [(height, width) for height, width in np.unique(store.whole_sizes, axis=0).tolist()]
    return [Bucket(store, size) for size in sorted(sizes, key=lambda size: size[0] / size[1])]


def split_by_bucket(examples: Examples) -> Iterator[Examples]:
    """Yield the examples of each bucket that has some."""
    for bucket in buckets_of(examples.store):
        if (chosen := np.isin(bucket.rows_in_store, examples.rows)).any():
            yield Examples(bucket, chosen, classes=(), with_captions=examples.with_captions)


def scales_of(store: Store, fit: str = "crop") -> np.ndarray:
    """Return the factor by which each image was resized."""
    height, width = store.pixels.shape[1:3]
    return (np.maximum if fit == "crop" else np.minimum)(height / store.heights, width / store.widths)
