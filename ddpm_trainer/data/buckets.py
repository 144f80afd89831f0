"""A store's images by aspect-ratio bucket, and their order, which is a pure function of the seed and the step.

In each epoch a bucket of n examples is shuffled, and dealt evenly into ceil(n / batch size) steps. The steps of all
the buckets are then shuffled together. So each example is in exactly one step of an epoch. A step with fewer examples
than rows takes its own examples again, each time with other noise, so that every process has its usual share.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ddpm_trainer.config.lengths import steps_in_epoch
from ddpm_trainer.core.randomness import Purpose, child_keys, permutation, root_key
from ddpm_trainer.data.images.resize import Size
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


def epoch_length(counts: tuple[int, ...], batch_size: int) -> int:
    """Return the steps in an epoch of buckets with these numbers of examples."""
    return sum(steps_in_epoch(count, batch_size) for count in counts)


def batch_of_step(seed: int, counts: tuple[int, ...], batch_size: int, step: int) -> tuple[int, np.ndarray]:
    """Return the number of a step's bucket, and for each position of its global batch a place in that bucket."""
    epoch, turn = divmod(step - 1, epoch_length(counts, batch_size))
    bucket, places = _steps_of_epoch(seed, counts, batch_size, epoch)[turn]
    return bucket, np.resize(places, batch_size)


@lru_cache(maxsize=2)
def _steps_of_epoch(seed: int, counts: tuple[int, ...], batch_size: int, epoch: int) -> list[tuple[int, np.ndarray]]:
    key_of_steps, *keys = child_keys(root_key(seed, Purpose.ORDER, epoch), torch.arange(1 + len(counts))).tolist()
    steps = [
        (bucket, places)
        for bucket, (count, key) in enumerate(zip(counts, keys, strict=True))
        for places in np.array_split(permutation(key, count).numpy(), steps_in_epoch(count, batch_size))
    ]
    return [steps[index] for index in permutation(key_of_steps, len(steps))]
