"""The batches of a text-to-image run: images of one size at a time, with their captions, framing and masks."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddpm_trainer.config.data import UsageOptions
from ddpm_trainer.core.batch import Batch
from ddpm_trainer.core.randomness import Purpose, child_keys, root_key, uniform
from ddpm_trainer.data.buckets import batch_of_step, epoch_length
from ddpm_trainer.data.captions import Caption
from ddpm_trainer.data.images.bucket_sizes import Size
from ddpm_trainer.data.stream import Examples, augment, example_indices, send
from ddpm_trainer.errors import TrainerError

_CPU = torch.device("cpu")

_MOST_REPEATS = 1000


@dataclass(frozen=True)
class Captioned:
    """Examples of one size, with what training makes of each one's caption and folder."""

    examples: Examples
    choices: Sequence[Sequence[Caption]]
    """The captions of each, of which one is drawn each time that it is seen."""
    repeats: Sequence[int]
    """How often each is seen in an epoch."""
    fit: str
    masks: np.ndarray | None = None
    """[n, height, width] in 0..1: where the loss counts."""

    @cached_property
    def captions(self) -> list[str]:
        """All the captions of all the examples."""
        return [caption.plain for choices in self.choices for caption in choices]

    @property
    def size(self) -> Size:
        _, height, width, _ = self.examples.store.pixels.shape
        return height, width

    @cached_property
    def epoch(self) -> np.ndarray:
        """The index of each example, as often as it is repeated."""
        return np.arange(len(self.examples)).repeat(self.repeats)

    @cached_property
    def scales(self) -> np.ndarray:
        """The factor by which each was resized."""
        return self.examples.store.scales(self.fit)[self.examples.rows]

    @cached_property
    def framing(self) -> np.ndarray:
        """[n, 6], as `Condition.framing`. The crop's corner is in the resized image, as SDXL was trained."""
        store, rows = self.examples.store, self.examples.rows
        own_sizes = np.stack([store.heights[rows], store.widths[rows]], axis=1)
        corners = ((self.scales[:, None] * own_sizes - self.size) / 2).round().clip(min=0)
        return np.concatenate([own_sizes, corners, np.broadcast_to(self.size, corners.shape)], axis=1, dtype=np.float32)

    def described(self, batch: Batch, indices: np.ndarray, captions: list[str] | None = None) -> Batch:
        """Return a batch of these examples with their framing, and these captions or else the first of each."""
        framing = send(torch.from_numpy(self.framing[indices]), batch.keys.device)
        captions = captions or [self.choices[index][0].plain for index in indices]
        return batch._replace(condition=batch.condition._replace(captions=captions, framing=framing))


class CaptionedStream:
    """An endless sequence of shuffled epochs, in which each step's examples are from one bucket."""

    def __init__(
        self,
        buckets: Sequence[Captioned],
        augmentation: UsageOptions,
        kept_tags: int | None = None,
        unmasked_weight: float = 0.0,
    ) -> None:
        """Shuffle the tags of each caption after the first `kept_tags`. None leaves captions as they are."""
        self._buckets = buckets
        self._counts = tuple(len(bucket.epoch) for bucket in buckets)
        self._augmentation = augmentation
        self._kept_tags = kept_tags
        self._unmasked_weight = unmasked_weight

    def __len__(self) -> int:
        return sum(self._counts)

    def epoch_length(self, batch_size: int) -> int:
        return epoch_length(self._counts, batch_size)

    def batch_at(self, seed: int, step: int, positions: range, batch_size: int, device: torch.device) -> Batch:
        bucket, indices = self._examples_at(seed, step, positions, batch_size)
        key = root_key(seed, Purpose.EXAMPLE, step)
        batch = bucket.examples.batch(indices, key, positions, batch_size, device, self._augmentation)
        keys = child_keys(key, torch.tensor(positions))  # reading the batch's own would wait for a GPU
        captions = [self._caption(bucket.choices[index], key) for index, key in zip(indices, keys, strict=True)]
        batch = bucket.described(batch, indices, captions)
        if bucket.masks is None:
            return batch
        masks = send(torch.from_numpy(bucket.masks[indices, None]), device)
        masks = augment(batch._replace(images=masks, precomputed=None), self._augmentation, keys).images
        return batch._replace(loss_weights=masks + (1 - masks) * self._unmasked_weight)

    def _caption(self, choices: Sequence[Caption], key: Tensor) -> str:
        quantile = float(uniform(key[None], Purpose.CAPTION_CHOICE, [1]))
        caption = choices[int(quantile * len(choices))]
        return caption.plain if self._kept_tags is None else caption.shuffled(self._kept_tags, int(key))

    def _examples_at(self, seed: int, step: int, positions: range, batch_size: int) -> tuple[Captioned, np.ndarray]:
        if len(self._buckets) == 1:  # a batch can then run on into the next epoch, as in any other run
            number, places = 0, example_indices(seed, len(self), (step - 1) * batch_size, batch_size)
        else:
            number, places = batch_of_step(seed, self._counts, batch_size, step)
        bucket = self._buckets[number]
        return bucket, bucket.epoch[places[positions.start : positions.stop]]


class CaptionedBatches:
    """The first `count` examples of some buckets by their hashes, on the CPU, with the same keys at every reading."""

    def __init__(self, buckets: Sequence[Captioned], count: int, batch_size: int, seed: int) -> None:
        self._buckets = buckets
        self._batch_size = batch_size
        self._key = root_key(seed, Purpose.HELD_OUT)
        everything = [
            (digest, number, index)
            for number, bucket in enumerate(buckets)
            for index, digest in enumerate(bucket.examples.store.digests[bucket.examples.rows])
        ]
        self._chosen = [(number, index) for _, number, index in sorted(everything)[:count]]

    def __iter__(self) -> Iterator[Batch]:
        count = len(self._chosen)

        def batch_of(position: int) -> tuple[int, int]:
            return self._chosen[position][0], position // self._batch_size

        for (number, _), members in groupby(range(count), batch_of):
            places = list(members)
            bucket, indices = self._buckets[number], np.array([self._chosen[place][1] for place in places])
            batch = bucket.examples.batch(indices, self._key, range(places[0], places[-1] + 1), count, _CPU)
            yield bucket.described(batch, indices)


class RepeatFolder(NamedTuple):
    """What the name of a folder such as 10_name says."""

    repeats: int
    caption: str


def repeat_folder_of(name: str) -> RepeatFolder | None:
    """Return the innermost such folder on an image's path, if there is one."""
    for folder in reversed(PurePosixPath(name).parent.parts):
        if match := re.fullmatch(r"([0-9]+)_(.*)", folder):
            return RepeatFolder(int(match[1]), match[2].strip())
    return None


def check_repeats(folder: RepeatFolder, name: str) -> None:
    """Refuse the folder of an image if it has more repeats than can be meant, or none."""
    if not 1 <= folder.repeats <= _MOST_REPEATS:
        raise TrainerError(
            f"--folder-repeats would show {name} {folder.repeats:,} times an epoch, and takes 1 to {_MOST_REPEATS:,}. "
            "Rename its folder, or change its num_repeats."
        )
