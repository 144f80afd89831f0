"""Whatever the data is, the loop sees a feed: step -> this process's micro-batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from ddpm_trainer.core.batch import Stream
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.training.schedule import shares, steps_in_epoch

MicroBatches = list[tuple[Any, float]]
"""Each batch with its share of the step's loss. The shares of all processes sum to 1."""


class Feed(ABC):
    batch_size: int | None = None
    """Over all processes and micro-batches, if it is known."""
    epoch_length: int | None = None

    @abstractmethod
    def steps_after(self, step: int) -> Iterator[MicroBatches]:
        """Endless."""

    def peek(self) -> MicroBatches:
        """The first step's batches, without using them up."""
        return next(self.steps_after(0))

    def state_dict(self) -> Any:
        return None

    def restore(self, states: Sequence[Any] | None) -> str | None:
        """Take up every process's saved state. Returns a warning if the data will differ from an unbroken run's."""
        return None


class StreamFeed(Feed):
    def __init__(self, stream: Stream, distributed: Distributed, batch_size: int, accumulate: int, seed: int) -> None:
        parts = distributed.size * accumulate
        if batch_size < parts:
            raise TrainerError(
                f"--batch-size {batch_size} is too small to give an example to each of {distributed.size} "
                f"process(es) x --accumulate {accumulate}."
            )
        self.batch_size, self.epoch_length = batch_size, steps_in_epoch(len(stream), batch_size)
        self._stream, self._size, self._seed, self._device = stream, batch_size, seed, distributed.device
        self._shares = shares(batch_size, parts)[distributed.rank * accumulate : (distributed.rank + 1) * accumulate]

    def steps_after(self, step: int) -> Iterator[MicroBatches]:
        while True:
            step += 1
            yield [
                (self._stream.batch_at(self._seed, step, share, self._size, self._device), len(share) / self._size)
                for share in self._shares
            ]


def weigh(batches: Sequence[Any], distributed: Distributed) -> MicroBatches:
    """Within a process, by their examples. Processes count equally, since they do not know each other's sizes."""
    counts = [count_examples(batch) or 1 for batch in batches]
    return [
        (to_device(batch, distributed.device), count / sum(counts) / distributed.size)
        for batch, count in zip(batches, counts, strict=True)
    ]


def to_device(batch: Any, device: torch.device) -> Any:
    return send_to_device(batch, device, non_blocking=device.type == "cuda")


def count_examples(batch: Any) -> int:
    """The length of the first tensor in a batch of any shape, or 0."""
    if isinstance(batch, Tensor):
        return len(batch) if batch.ndim else 0
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next(filter(None, map(count_examples, parts)), 0)
