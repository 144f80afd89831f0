"""The endless stream of training batches, as a pure function of (seed, step, position)."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ddpm_trainer.core.batch import Batch
from ddpm_trainer.core.randomness import Purpose, child_keys, permutation, root_key, uniform
from ddpm_trainer.data.store import Store

_MOST_VALIDATED = 256


class Examples:
    """Some of a store's rows, ordered by content so that names and containers make no difference."""

    def __init__(self, store: Store, chosen: np.ndarray, classes: Sequence[str], with_captions: bool) -> None:
        self.store, self.with_captions = store, with_captions
        numbers = {name: number for number, name in enumerate(classes)}
        self._renumbered = np.array([*(numbers.get(name, -1) for name in store.classes), -1])
        rows = np.flatnonzero(chosen)
        self.rows = rows[np.lexsort((self.labels(rows), store.digests[rows]))]

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def distinct(self) -> np.ndarray:
        """The index of the first of each image's copies."""
        return np.unique(self.store.digests[self.rows], return_index=True)[1]

    def labels(self, rows: np.ndarray) -> np.ndarray:
        return self._renumbered[self.store.labels[rows]]

    def captions(self, rows: np.ndarray) -> list[str]:
        return [self.store.caption(row) for row in rows] if self.with_captions else [""] * len(rows)

    def batch(
        self, indices: np.ndarray, key: int, positions: range, size: int, step: int, device: torch.device
    ) -> Batch:
        rows, places = self.rows[indices], torch.arange(positions.start, positions.stop)
        parts = (
            torch.from_numpy(self.store.pixels[rows]),
            torch.from_numpy(self.labels(rows)),
            child_keys(key, places),
        )
        pixels, labels, keys, places = (_send(part, device) for part in (*parts, places))  # pixels travel as bytes
        images = rearrange(pixels, "n h w c -> n c h w").float().div_(127.5).sub_(1)
        return Batch(images, labels, self.captions(rows), keys, places, size, step)


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pinned memory does not wait for the work that a GPU has queued."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class TrainingStream:
    def __init__(self, examples: Examples, flip: bool, shift: int) -> None:
        self.examples, self._flip, self._shift = examples, flip, shift

    def __len__(self) -> int:
        return len(self.examples)

    def batch_at(self, seed: int, step: int, positions: range, batch_size: int, device: torch.device) -> Batch:
        indices = example_indices(seed, len(self), (step - 1) * batch_size + positions.start, len(positions))
        key = root_key(seed, Purpose.EXAMPLE, step)
        return self._augmented(self.examples.batch(indices, key, positions, batch_size, step, device))

    def read_unique(self, places: range) -> tuple[Tensor, Tensor]:
        """Some of the distinct images as training would show them, with their labels. No seed affects them."""
        indices = self.examples.distinct[places.start : places.stop]
        batch = self._augmented(self.examples.batch(indices, 0, places, len(places), 0, torch.device("cpu")))
        return batch.images, batch.labels

    def _augmented(self, batch: Batch) -> Batch:
        if self._flip or self._shift:
            return batch._replace(images=augment(batch.images, batch.keys, self._flip, self._shift))
        return batch


class HeldOutBatches:
    """The same examples with the same keys at every reading."""

    def __init__(self, examples: Examples, seed: int, batch_size: int) -> None:
        self._examples, self._key, self._batch_size = examples, root_key(seed, Purpose.HELD_OUT), batch_size

    def __iter__(self) -> Iterator[Batch]:
        count = min(len(self._examples), _MOST_VALIDATED)
        for first in range(0, count, self._batch_size):
            positions = range(first, min(count, first + self._batch_size))
            yield self._examples.batch(np.array(positions), self._key, positions, count, 0, torch.device("cpu"))


def example_indices(seed: int, examples: int, first: int, count: int) -> np.ndarray:
    """Places first, first + 1, ... of an endless sequence in which each pass is a fresh permutation."""
    epochs = range(first // examples, (first + count - 1) // examples + 1)
    pieces = [
        _order(seed, examples, epoch)[max(0, first - epoch * examples) : first + count - epoch * examples]
        for epoch in epochs
    ]
    return np.concatenate(pieces)


@lru_cache(maxsize=2)
def _order(seed: int, examples: int, epoch: int) -> np.ndarray:
    return permutation(root_key(seed, Purpose.ORDER, epoch), examples).numpy()


def augment(images: Tensor, keys: Tensor, flip: bool, shift: int) -> Tensor:
    """Each image is mirrored and moved by its own key. What moves in at an edge repeats the edge."""
    mirror, down, across = uniform(keys, Purpose.AUGMENT, [3]).unbind(1)
    if flip:
        images = torch.where((mirror < 0.5)[:, None, None, None], images.flip(3), images)
    for dimension, draw in ((2, down), (3, across)) if shift else ():
        side = images.shape[dimension]
        offsets = (draw * (2 * shift + 1)).long().clamp(max=2 * shift) - shift
        sources = (torch.arange(side, device=images.device) - offsets[:, None]).clamp(0, side - 1)
        images = images.gather(dimension, sources[:, None].unsqueeze(5 - dimension).expand_as(images))
    return images
