"""A store with the pictures of other stores as further channels: an image with its mask, or several inputs as one."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ddpm_trainer.data.store import Store

NO_PARTNER = -1

Partners = tuple[Store, np.ndarray]
"""A store of the same size, and int [n, m]: for each image the rows there that belong to it, which are united."""


class Joined(Store):
    """Nothing is copied. `values` and `whole` have all the channels, and `pixels` still shows the first store alone."""

    def __init__(self, store: Store, partners: Sequence[Partners]) -> None:
        vars(self).update(vars(store))
        self._store, self._partners = store, partners
        channels = store.channels + sum(other.channels for other, _ in partners)
        dtype = np.result_type(store.values, *(other.values for other, _ in partners))
        self.values: Any = _Rows(self._values_of, (*store.values.shape[:3], channels), dtype)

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


class _Rows:
    """Reads as [n, height, width, channels] does."""

    def __init__(self, read: Callable[[Any], np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._read = read
        self.shape = shape
        self.nbytes = int(np.prod(shape)) * dtype.itemsize

    def __getitem__(self, chosen: np.ndarray | slice) -> np.ndarray:
        return self._read(chosen)
