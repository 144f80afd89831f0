"""Large pictures as a set of tiles, for a model of crops.

Each tile is one example. So a picture counts by its area, and all that needs a set of images, from the mixture to the
check for copies, has one even if there is a single photograph.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ddpm_trainer.core.randomness import child_keys
from ddpm_trainer.data.store import Store

_STEPS_TO_A_SIDE = 4  # any crop is then within an eighth of a side of some tile, as the check for copies needs
_MOST_TILES = 2**14  # beyond these they lie further apart, but each picture keeps one


class Tiles(Store):
    """Overlapping tiles of a store whose pictures are kept whole, as a store. Nothing is copied.

    A tile's own "whole" reaches as far as the next tiles' corners, so random crops of those cover every position once.
    """

    def __init__(self, store: Store) -> None:
        vars(self).update(vars(store))
        self._store = store
        size = np.array(store.pixels.shape[1:3])
        positions = store.whole_sizes - size + 1  # [pictures, 2], at which a crop can begin
        step = np.maximum(size // _STEPS_TO_A_SIDE, math.ceil(math.sqrt(positions.prod(1).sum() / _MOST_TILES)))
        counts = -(-positions // step)
        self.pictures = pictures = np.repeat(np.arange(len(store)), counts.prod(1))
        """[n]: each tile's row in the store."""
        numbers = np.arange(len(pictures)) - np.searchsorted(pictures, pictures)
        places = np.stack(np.divmod(numbers, counts[pictures, 1]), axis=1)
        self._corners, ends = (each * positions[pictures] // counts[pictures] for each in (places, places + 1))
        self.whole_sizes = ends - self._corners + size - 1

        self.labels, self.held_out = store.labels[pictures], store.held_out[pictures]
        self.heights, self.widths = store.heights[pictures], store.widths[pictures]
        self.digests = _labels_of(store.digests[pictures], self._corners)
        self.twins = _labels_of(store.twins[pictures], self._corners)
        self.groups = _labels_of(store.twins[pictures], self._corners // size)  # tiles that mostly overlap
        self.values: Any = _Corners(self, (len(pictures), *store.values.shape[1:]), np.asarray)
        self.pixels: Any = _Corners(self, (len(pictures), *store.pixels.shape[1:]), store.shown)

    def whole(self, row: int) -> np.ndarray:
        (top, left), (height, width) = self._corners[row], self.whole_sizes[row]
        return self._store.crop(self.pictures[row], np.s_[top : top + height, left : left + width])

    def caption(self, row: int) -> str:
        return self._store.caption(self.pictures[row])

    def names(self) -> list[str]:
        names = self._store.names()
        return [f"{names[row]} at {left},{top}" for row, (top, left) in zip(self.pictures, self._corners, strict=True)]


class _Corners:
    """Reads as [n, height, width, channels] does, from the top left of each tile's whole."""

    def __init__(self, tiles: Tiles, shape: tuple[int, ...], view: Callable[[np.ndarray], np.ndarray]) -> None:
        self._view = view
        self._tiles = tiles
        self._rows = np.arange(shape[0])
        self.shape = shape
        self.nbytes = math.prod(shape) * self[:1].itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, chosen: np.ndarray | slice) -> np.ndarray:
        corners = [self._tiles.whole(row)[: self.shape[1], : self.shape[2]] for row in self._rows[chosen]]
        return self._view(np.stack(corners))


def _labels_of(pictures: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return a hash of each picture's label and of a place in it, [n, 2]. None is negative."""
    return (child_keys(0, torch.from_numpy(pictures ^ (places[:, 0] << 32 | places[:, 1]))).numpy()) & (2**63 - 1)
