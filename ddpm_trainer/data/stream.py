"""From the store to batches. The endless training stream is a pure function of (seed, step, position)."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ddpm_trainer.config.data import AugmentSpec
from ddpm_trainer.core.batch import ANY_CLASS, Batch, Condition
from ddpm_trainer.core.randomness import Purpose, child_keys, permutation, root_key
from ddpm_trainer.data.augment import augment
from ddpm_trainer.data.store import Store

_CPU = torch.device("cpu")
_HALF_OF_WHITE = 255 / 2


class Examples:
    """Some of a store's rows, ordered by content so that names and containers make no difference."""

    def __init__(self, store: Store, chosen: np.ndarray, classes: Sequence[str], *, with_captions: bool) -> None:
        """Take the rows where `chosen` is true, with labels as numbers in `classes`."""
        self.store = store
        self.with_captions = with_captions
        self._has_classes = bool(classes)
        class_ids = {name: number for number, name in enumerate(classes)}
        # By the store's own number for a class. Its -1, for no label, finds the last entry.
        self._class_ids = np.array([*(class_ids.get(name, ANY_CLASS) for name in store.classes), ANY_CLASS])
        rows = np.flatnonzero(chosen)
        self.rows = rows[np.lexsort((self.class_ids(rows), store.digests[rows]))]

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def distinct(self) -> np.ndarray:
        """The index of the first of each image's copies."""
        return np.unique(self.store.digests[self.rows], return_index=True)[1]

    def class_ids(self, rows: np.ndarray) -> np.ndarray:
        return self._class_ids[self.store.labels[rows]]

    def captions(self, rows: np.ndarray) -> list[str]:
        """Return each row's caption, which is empty if it has none or captions are not in use."""
        return [self.store.caption(row) for row in rows] if self.with_captions else [""] * len(rows)

    def batch(self, indices: np.ndarray, key: int, positions: range, global_size: int, device: torch.device) -> Batch:
        """Return these examples, to stand at these positions of a global batch whose random key is `key`."""
        rows = self.rows[indices]
        places = torch.arange(positions.start, positions.stop)
        pixels = _send(torch.from_numpy(self.store.pixels[rows]), device)  # as bytes, a quarter of the floats' size
        return Batch(
            images=rearrange(pixels, "n h w c -> n c h w").float().div_(_HALF_OF_WHITE).sub_(1),
            condition=self._condition(rows, device),
            keys=_send(child_keys(key, places), device),
            positions=_send(places, device),
            global_size=global_size,
        )

    def _condition(self, rows: np.ndarray, device: torch.device) -> Condition:
        """Return what the data says about these rows."""
        return Condition(
            class_ids=_send(torch.from_numpy(self.class_ids(rows)), device) if self._has_classes else None,
            captions=self.captions(rows),
        )


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a tensor on the device. A copy from pinned memory does not wait for the work that a GPU has queued."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class TrainingStream:
    """The examples in an endless sequence of shuffled epochs, augmented."""

    def __init__(self, examples: Examples, augmentation: AugmentSpec) -> None:
        self.examples = examples
        self._augmentation = augmentation

    def __len__(self) -> int:
        return len(self.examples)

    def batch_at(self, seed: int, step: int, positions: range, batch_size: int, device: torch.device) -> Batch:
        indices = example_indices(seed, len(self), (step - 1) * batch_size + positions.start, len(positions))
        key = root_key(seed, Purpose.EXAMPLE, step)
        return augment(self.examples.batch(indices, key, positions, batch_size, device), self._augmentation)

    def read_unique(self, places: range) -> Batch:
        """Return some of the distinct images as training would show them, on the CPU. No seed affects them."""
        indices = self.examples.distinct[places.start : places.stop]
        return augment(self.examples.batch(indices, 0, places, len(places), _CPU), self._augmentation)


class FixedBatches:
    """The first `count` of some examples, on the CPU, with the same keys at every reading."""

    def __init__(self, examples: Examples, count: int, batch_size: int = 16, seed: int = 0) -> None:
        self._examples = examples
        self._count = min(count, len(examples))
        self._batch_size = batch_size
        self._key = root_key(seed, Purpose.HELD_OUT)

    def __iter__(self) -> Iterator[Batch]:
        for first in range(0, self._count, self._batch_size):
            positions = range(first, min(self._count, first + self._batch_size))
            yield self._examples.batch(np.array(positions), self._key, positions, self._count, _CPU)


def example_indices(seed: int, examples: int, first: int, count: int) -> np.ndarray:
    """Return `count` places, from `first` on, of an endless sequence in which each epoch is a fresh permutation."""
    end = first + count
    pieces = []
    for epoch in range(first // examples, (end - 1) // examples + 1):
        epoch_start = epoch * examples
        pieces.append(_order(seed, examples, epoch)[max(0, first - epoch_start) : end - epoch_start])
    return np.concatenate(pieces)


@lru_cache(maxsize=2)
def _order(seed: int, examples: int, epoch: int) -> np.ndarray:
    return permutation(root_key(seed, Purpose.ORDER, epoch), examples).numpy()
