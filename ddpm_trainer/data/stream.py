"""From the store to augmented batches on the device. The training stream is a pure function of seed, step and place."""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ddpm_trainer.config.data import UsageOptions
from ddpm_trainer.config.inputs import InputOptions
from ddpm_trainer.core.batch import ANY_CLASS, Batch, Condition
from ddpm_trainer.core.devices import SHARE_OF_MEMORY_FOR_DATA, is_gpu, memory_of
from ddpm_trainer.core.images import from_bytes
from ddpm_trainer.core.randomness import Purpose, child_keys, permutation, root_key, uniform
from ddpm_trainer.data.derived_inputs import with_derived_inputs
from ddpm_trainer.data.images.picture import stretched
from ddpm_trainer.data.pairs import Pairs
from ddpm_trainer.data.store import Store

_CPU = torch.device("cpu")
_AS_THEY_ARE = UsageOptions()

_HEIGHT, _WIDTH = 2, 3  # the dimensions of [n, channels, height, width]


class Examples:
    """Some of a store's rows, ordered by content so that names and containers make no difference."""

    def __init__(
        self,
        store: Store,
        chosen: np.ndarray,
        classes: Sequence[str],
        *,
        with_captions: bool,
        inputs: InputOptions | None = None,
        pairs: Pairs | None = None,
    ) -> None:
        """Take the rows where `chosen` is true, with labels as numbers in `classes`.

        Any `inputs` are those of `pairs`, or else are derived from the images.
        """
        self.store = store
        self.inputs = inputs
        self.pairs = pairs
        self.precomputed: Sequence[np.ndarray] = ()
        self.with_captions = with_captions
        self._gather = Gatherer()
        self.classes = classes
        class_ids = {name: number for number, name in enumerate(classes)}
        # By the store's own number for a class. Its -1, for no label, finds the last entry.
        self._class_ids = np.array([*(class_ids.get(name, ANY_CLASS) for name in store.classes), ANY_CLASS])
        rows = np.flatnonzero(chosen)
        self.rows = rows[np.lexsort((self.input_digests(rows), self.class_ids(rows), store.digests[rows]))]

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def distinct(self) -> np.ndarray:
        """The index of one image of each set of near duplicates."""
        return np.unique(self.store.twins[self.rows], return_index=True)[1]

    @cached_property
    def independent(self) -> np.ndarray:
        """The index of one image of each group. These are what counts wherever a number protects privacy."""
        return np.unique(self.store.groups[self.rows], return_index=True)[1]

    def names(self) -> list[str]:
        names = self.store.names()
        return [names[row] for row in self.rows]

    def class_ids(self, rows: np.ndarray) -> np.ndarray:
        return self._class_ids[self.store.labels[rows]]

    def captions(self, rows: np.ndarray) -> list[str]:
        """Return each row's caption, which is empty if it has none or captions are not in use."""
        return [self.store.caption(row) for row in rows] if self.with_captions else [""] * len(rows)

    def input_digests(self, rows: np.ndarray) -> np.ndarray:
        """Return a hash of each row's paired input, or zeros."""
        return self.pairs.inputs.digests[self.pairs.rows[rows]] if self.pairs else np.zeros_like(rows)

    def with_precomputed(self, views: Sequence[np.ndarray]) -> "Examples":
        """Return these examples with columns of what a codec makes of them: as they are, and for --flip mirrored."""
        examples = copy.copy(self)
        examples.precomputed = views
        return examples

    def kept_on_the_host(self) -> "Examples":
        """Return these examples, but never kept on a GPU, for a model that needs all of its memory."""
        examples = copy.copy(self)
        examples._gather = Gatherer(share_of_memory=0)
        return examples

    def batch(
        self,
        indices: np.ndarray,
        key: int,
        positions: range,
        global_size: int,
        device: torch.device,
        augmentation: UsageOptions | None = None,
        *,
        crops: bool = False,
    ) -> Batch:
        """Return these examples, to stand at these positions of a global batch whose random key is `key`.

        Training gives an `augmentation`, and may ask for random `crops` of images that are kept whole.
        """
        rows = self.rows[indices]
        places = torch.arange(positions.start, positions.stop)
        keys = child_keys(key, places)
        takes_crops = crops and not self.precomputed  # whose columns are of each tile as it lies
        corners = uniform(keys, Purpose.CROP, [2]).numpy() if takes_crops else None
        batch = Batch(
            images=self._read(self.store, rows, corners, device),
            condition=self._condition(rows, corners, device),
            keys=send(keys, device),
            positions=send(places, device),
            global_size=global_size,
            precomputed=self._views(rows, device),
        )
        batch = augment(batch, augmentation or _AS_THEY_ARE, keys)
        return with_derived_inputs(batch, self.inputs) if self.inputs else batch

    def _condition(self, rows: np.ndarray, corners: np.ndarray | None, device: torch.device) -> Condition:
        """Return what the data says about these rows."""
        input_images = None
        if self.pairs and self.inputs:
            input_images = self._read(self.pairs.inputs, self.pairs.rows[rows], corners, device)
            input_images = stretched(input_images, self.inputs)
        return Condition(
            class_ids=send(torch.from_numpy(self.class_ids(rows)), device) if self.classes else None,
            captions=self.captions(rows),
            input_images=input_images,
        )

    def _views(self, rows: np.ndarray, device: torch.device) -> Tensor | None:
        if not self.precomputed:
            return None
        return torch.stack([self._gather(view, rows, device) for view in self.precomputed], dim=1)

    def _read(self, store: Store, rows: np.ndarray, corners: np.ndarray | None, device: torch.device) -> Tensor:
        """Return the rows' images in -1..1. With [n, 2] `corners`, quantiles down and across, they are crops."""
        # They reach the device as bytes, a quarter of the floats' size.
        if corners is None:
            pixels = self._gather(store.values, rows, device)
        else:
            pixels = send(torch.from_numpy(_crops(store, rows, corners)), device)
        return from_bytes(rearrange(pixels, "n h w c -> n c h w"))


def _crops(store: Store, rows: np.ndarray, corners: np.ndarray) -> np.ndarray:
    height, width = size = store.pixels.shape[1:3]
    starts = (corners.astype(float) * (store.whole_sizes[rows] - size + 1)).astype(int)
    return np.stack(
        [store.crop(row, np.s_[y : y + height, x : x + width]) for row, (y, x) in zip(rows, starts, strict=True)]
    )


class TrainingStream:
    """The examples in an endless sequence of shuffled epochs, augmented."""

    def __init__(self, examples: Examples, augmentation: UsageOptions, *, crops: bool = False) -> None:
        self.examples = examples
        self._batch = partial(examples.batch, augmentation=augmentation, crops=crops)
        self._epoch = balanced(examples.class_ids(examples.rows), augmentation.class_repeats)

    def __len__(self) -> int:
        return len(self._epoch)

    def batch_at(self, seed: int, step: int, positions: range, batch_size: int, device: torch.device) -> Batch:
        indices = example_indices(seed, len(self), (step - 1) * batch_size + positions.start, len(positions))
        key = root_key(seed, Purpose.EXAMPLE, step)
        return self._batch(self._epoch[indices], key, positions, batch_size, device)

    def read_unique(self, places: range, device: torch.device = _CPU) -> Batch:
        """Return some of the independent images as training would show them. No seed affects them."""
        indices = self.examples.independent[places.start : places.stop]
        return self._batch(indices, 0, places, len(places), device)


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


def balanced(class_ids: np.ndarray, most_repeats: int) -> np.ndarray:
    """Return the examples of one epoch, with each rare class repeated to about the size of the largest."""
    _, places, sizes = np.unique(class_ids, return_inverse=True, return_counts=True)
    repeats = (sizes.max() / sizes).round().clip(max=most_repeats).astype(int)
    return np.repeat(np.arange(len(class_ids)), repeats[places])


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


def augment(batch: Batch, spec: UsageOptions, host_keys: Tensor | None = None) -> Batch:
    """Return the batch with each image mirrored and moved by its own key, and its input along with it.

    `batch.precomputed` must hold each image's views along its second dimension: as it is, and for --flip mirrored.
    `host_keys` are the batch's keys on the CPU, where hashing so few of them launches nothing.
    """
    if not spec.flip and not spec.shift:
        return batch if batch.precomputed is None else batch._replace(precomputed=batch.precomputed[:, 0])
    keys = batch.keys if host_keys is None else host_keys
    quantiles = send(uniform(keys, Purpose.AUGMENT, [3]), batch.images.device)
    is_mirrored = (quantiles[:, 0] < 0.5)[:, None, None, None]

    def vary(images: Tensor) -> Tensor:
        if spec.flip:
            images = torch.where(is_mirrored, images.flip(_WIDTH), images)
        return shift(images, quantiles[:, 1:], spec.shift) if spec.shift else images

    inputs, views = batch.condition.input_images, batch.precomputed
    return batch._replace(
        images=vary(batch.images),
        condition=batch.condition._replace(input_images=None if inputs is None else vary(inputs)),
        precomputed=None if views is None else torch.where(is_mirrored, views[:, -1], views[:, 0]),
    )


def shift(images: Tensor, quantiles: Tensor, most: int) -> Tensor:
    """Move each image down and across by up to `most` pixels each way, as [n, 2] quantiles in (0, 1) decide."""
    down, across = ((quantiles * (2 * most + 1)).long().clamp(max=2 * most) - most).unbind(1)  # all equally likely
    return _shift_along(_shift_along(images, down, _HEIGHT), across, _WIDTH)


def _shift_along(images: Tensor, offsets: Tensor, dimension: int) -> Tensor:
    """Move each image by its offset along one dimension. What moves in at an edge repeats the edge."""
    side = images.shape[dimension]
    sources = (torch.arange(side, device=images.device) - offsets[:, None]).clamp(0, side - 1)  # [n, side]
    shape = [len(images), 1, 1, 1]
    shape[dimension] = side
    return images.gather(dimension, sources.reshape(shape).expand_as(images))


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a tensor on the device. A copy from pinned memory does not wait for the work that a GPU has queued."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Gatherer:
    """Takes rows of arrays to a device. Arrays that fit on a GPU stay there, so that only row numbers are sent."""

    def __init__(self, share_of_memory: float = SHARE_OF_MEMORY_FOR_DATA) -> None:
        self._share_of_memory = share_of_memory
        self._resident: dict[int, tuple[np.ndarray, Tensor]] = {}
        """By the array's id, which stays its own while it is held here."""

    def __call__(self, array: np.ndarray, rows: np.ndarray, device: torch.device) -> Tensor:
        if is_gpu(device) and (whole := self._on_device(array, device)) is not None:
            return whole.index_select(0, send(torch.from_numpy(rows.astype(np.int64)), device))
        return send(torch.from_numpy(array[rows]), device)

    def _on_device(self, array: np.ndarray, device: torch.device) -> Tensor | None:
        if id(array) not in self._resident:
            held = sum(other.nbytes for other, _ in self._resident.values())
            if held + array.nbytes > self._share_of_memory * memory_of(device):
                return None
            self._resident[id(array)] = array, torch.tensor(array[:], device=device)
        return self._resident[id(array)][1]
