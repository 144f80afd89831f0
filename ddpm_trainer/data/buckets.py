"""A store's images by aspect-ratio bucket, and their order, which is a pure function of the seed and the step.

In each epoch a bucket of n examples is shuffled, and dealt evenly into ceil(n / batch size) steps. The steps of all
the buckets are then shuffled together. So each example is in exactly one step of an epoch. A step with fewer examples
than rows takes its own examples again, each time with other noise, so that every process has its usual share.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch

from ddpm_trainer.config.lengths import steps_in_epoch
from ddpm_trainer.core.randomness import Purpose, child_keys, permutation, root_key
from ddpm_trainer.data.store import Store
from ddpm_trainer.data.stream import Examples
from ddpm_trainer.data.views import Selection

NOTICEABLY_ENLARGED = 1.005
"""The factor of resizing above which an image is reported."""


def buckets_of(store: Store) -> list[Selection]:
    """Return the rows that are kept at each size, as stores of those sizes, from the widest to the tallest."""
    sizes = [(height, width) for height, width in np.unique(store.whole_sizes, axis=0).tolist()]
    sizes.sort(key=lambda size: size[0] / size[1])
    return [Selection(store, np.flatnonzero((store.whole_sizes == size).all(axis=1)), size) for size in sizes]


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
