"""Stores that show another in a new way, and copy nothing: with further channels, as one bucket, or as tiles."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch

from ddpm_trainer.core.randomness import child_keys
from ddpm_trainer.data.images.bucket_sizes import Size
from ddpm_trainer.data.store import Store

NO_PARTNER = -1

Partners = tuple[Store, np.ndarray]
"""A store of the same size, and int [n, m]: for each image the rows there that belong to it, which are united."""

_STEPS_TO_A_SIDE = 4  # any crop is then within an eighth of a side of some tile, as the check for copies needs
_MOST_TILES = 2**14  # beyond these they lie further apart, but each picture keeps one


class _Images:
    """Reads as [n, height, width, channels] does, from images that do not lie side by side on the disk."""

    def __init__(self, read: Callable[[Any], np.ndarray], shape: tuple[int, ...]) -> None:
        self._read = read
        self.shape = shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, chosen: np.ndarray | slice) -> np.ndarray:
        return self._read(chosen)

    @cached_property
    def nbytes(self) -> int:
        return len(self) * self[:1].nbytes


class Joined(Store):
    """A store with the pictures of others as further channels: an image with its mask, or several inputs as one.

    `values` and `whole` have all the channels, and `pixels` still shows the first store alone.
    """

    def __init__(self, store: Store, partners: Sequence[Partners]) -> None:
        vars(self).update(vars(store))
        self._store, self._partners = store, partners
        channels = store.channels + sum(other.channels for other, _ in partners)
        self.values: Any = _Images(self._values_of, (*store.values.shape[:3], channels))

    @property
    def channels(self) -> int:
        return self._store.channels

    @property
    def has_partners(self) -> np.ndarray:
        return np.all([rows[:, 0] != NO_PARTNER for _, rows in self._partners], axis=0)

    @property
    def partner_digests(self) -> np.ndarray:
        sums = (other.digests[rows].sum(axis=1) for other, rows in self._partners)  # these wrap around
        return reduce(lambda first, second: 3 * first + second, sums)

    def whole(self, row: int) -> np.ndarray:
        return self.crop(row, (slice(None), slice(None)))

    def crop(self, row: int, window: tuple[slice, slice]) -> np.ndarray:
        others = (np.max([other.crop(each, window) for each in rows[row]], axis=0) for other, rows in self._partners)
        return joined_channels([self._store.crop(row, window), *others])

    def _values_of(self, chosen: Any) -> np.ndarray:
        others = (other.values[rows[chosen]].max(axis=1) for other, rows in self._partners)
        return joined_channels([self._store.values[chosen], *others])


def joined_channels(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Join pictures of 8 or 16 bits along their last dimension, at the greater depth."""
    dtype = np.result_type(*parts)
    return np.concatenate([part * dtype.type(np.iinfo(dtype).max // np.iinfo(part.dtype).max) for part in parts], -1)


class Selection(Store):
    """Some rows of a store whose images are kept whole. Each is shown by the top left of its whole, at one size."""

    def __init__(self, store: Store, rows: np.ndarray, size: Size) -> None:
        vars(self).update(vars(store))
        self._store, self.rows_in_store = store, rows
        self.digests, self.twins, self.groups = store.digests[rows], store.twins[rows], store.groups[rows]
        self.labels, self.held_out = store.labels[rows], store.held_out[rows]
        self.heights, self.widths, self.whole_sizes = store.heights[rows], store.widths[rows], store.whole_sizes[rows]
        own_rows, window = np.arange(len(rows)), np.s_[: size[0], : size[1]]

        def read(chosen: np.ndarray | slice) -> np.ndarray:
            return np.stack([self.crop(row, window) for row in own_rows[chosen]])

        self.values: Any = _Images(read, (len(rows), *size, store.values.shape[3]))
        self.pixels: Any = _Images(lambda chosen: store.shown(read(chosen)), (len(rows), *size, store.pixels.shape[3]))

    def whole(self, row: int) -> np.ndarray:
        return self._store.whole(self.rows_in_store[row])

    def caption(self, row: int) -> str:
        return self._store.caption(self.rows_in_store[row])

    def names(self) -> list[str]:
        names = self._store.names()
        return [names[row] for row in self.rows_in_store]


class Tiles(Selection):
    """Large pictures as a set of overlapping tiles, for a model of crops.

    Each tile is one example. So a picture counts by its area, and all that needs a set of images, from the mixture to
    the check for copies, has one even if there is a single photograph.

    A tile's own "whole" reaches as far as the next tiles' corners, so random crops of those cover every position once.
    """

    def __init__(self, store: Store) -> None:
        size = np.array(store.pixels.shape[1:3])
        positions = store.whole_sizes - size + 1  # [pictures, 2], at which a crop can begin
        step = np.maximum(size // _STEPS_TO_A_SIDE, math.ceil(math.sqrt(positions.prod(1).sum() / _MOST_TILES)))
        counts = -(-positions // step)
        pictures = np.repeat(np.arange(len(store)), counts.prod(1))
        super().__init__(store, pictures, store.pixels.shape[1:3])

        numbers = np.arange(len(pictures)) - np.searchsorted(pictures, pictures)
        places = np.stack(np.divmod(numbers, counts[pictures, 1]), axis=1)
        self._corners, ends = (each * positions[pictures] // counts[pictures] for each in (places, places + 1))
        self.whole_sizes = ends - self._corners + size - 1
        self.digests = _labels_of(store.digests[pictures], self._corners)
        self.twins = _labels_of(store.twins[pictures], self._corners)
        self.groups = _labels_of(store.twins[pictures], self._corners // size)  # tiles that mostly overlap

    def whole(self, row: int) -> np.ndarray:
        (top, left), (height, width) = self._corners[row], self.whole_sizes[row]
        return self._store.crop(self.rows_in_store[row], np.s_[top : top + height, left : left + width])

    def names(self) -> list[str]:
        return [f"{name} at {left},{top}" for name, (top, left) in zip(super().names(), self._corners, strict=True)]


def _labels_of(pictures: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return a hash of each picture's label and of a place in it, [n, 2]. None is negative."""
    return (child_keys(0, torch.from_numpy(pictures ^ (places[:, 0] << 32 | places[:, 1]))).numpy()) & (2**63 - 1)
