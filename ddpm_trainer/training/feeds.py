"""The loop's view of any data: a feed gives this process's micro-batches for each step."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from ddpm_trainer.config.lengths import steps_in_epoch
from ddpm_trainer.core.batch import Stream
from ddpm_trainer.core.devices import is_gpu
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.training.schedule import split_batch


class MicroBatch(NamedTuple):
    """The input of one forward pass."""

    batch: Any
    share: float
    """Its part of the step's loss. The shares of a step sum to 1 over all processes."""
    number: int | None
    """Its place among all of the run's micro-batches, which seeds its dropout. None leaves the generators alone."""


@runtime_checkable
class CountsItsEpochs(Protocol):
    """A stream whose epochs take more steps than its length says, as one of buckets does."""

    def epoch_length(self, batch_size: int) -> int: ...


class Feed(ABC):
    """Endless data, in steps."""

    batch_size: int | None = None
    """The examples in a step, over all processes and micro-batches, if that is known."""
    epoch_length: int | None = None
    """The steps in an epoch, if there are epochs."""

    def __init__(self, distributed: Distributed, accumulate: int, seed: int) -> None:
        self._distributed = distributed
        self._accumulate = accumulate
        self._seed = seed

    @abstractmethod
    def steps_after(self, step: int) -> Iterator[list[MicroBatch]]:
        """Yield the micro-batches of each later step, on the device and without end."""

    def prefetch(self, step: int) -> None:  # noqa: B027
        """Begin on a step's micro-batches ahead of time, if that leaves the feed's state as it is."""

    def peek(self) -> list[MicroBatch]:
        """Return the first step's micro-batches, without using them up."""
        return next(self.steps_after(0))

    def state_dict(self) -> Any:
        """Return this process's place in the data, or None if that follows from the step."""
        return None

    def restore(self, states: Sequence[Any] | None) -> str | None:
        """Take up every process's saved state. Return a warning if the data will differ from an unbroken run's."""
        return None

    def examples_in(self, micro_batches: Sequence[MicroBatch]) -> int:
        """Return the examples in a step. If that is unknown, the other processes are taken to have as many as this."""
        return self.batch_size or self._distributed.size * sum(count_examples(part.batch) for part in micro_batches)

    def _number(self, step: int, index: int) -> int:
        """Return the place of one of this process's micro-batches among those of all steps and processes."""
        return (step * self._distributed.size + self._distributed.rank) * self._accumulate + index

    def _weigh(self, step: int, batches: Sequence[Any]) -> list[MicroBatch]:
        """Return a step's batches, weighted by their examples.

        Processes count equally, since they do not know each other's sizes.
        """
        counts = [count_examples(batch) or 1 for batch in batches]
        return [
            MicroBatch(
                batch=to_device(batch, self._distributed.device),
                share=counts[index] / sum(counts) / self._distributed.size,
                number=self._number(step, index),
            )
            for index, batch in enumerate(batches)
        ]


class StreamFeed(Feed):
    """A stream, of which each process reads only its own positions of the global batch."""

    def __init__(self, stream: Stream, batch_size: int, distributed: Distributed, accumulate: int, seed: int) -> None:
        super().__init__(distributed, accumulate, seed)
        parts = distributed.size * accumulate
        if batch_size < parts:
            raise TrainerError(
                f"--batch-size {batch_size} is too small to give an example to each of {distributed.size} "
                f"process(es) x --accumulate {accumulate}."
            )
        self.batch_size: int = batch_size
        self.epoch_length = steps_in_epoch(len(stream), batch_size)
        if isinstance(stream, CountsItsEpochs):
            self.epoch_length = stream.epoch_length(batch_size)
        self._stream = stream
        first = distributed.rank * accumulate
        self._own_positions = split_batch(batch_size, parts)[first : first + accumulate]
        self._prefetched: dict[int, list[MicroBatch]] = {}

    def steps_after(self, step: int) -> Iterator[list[MicroBatch]]:
        for following in itertools.count(step + 1):
            yield self._prefetched.pop(following, []) or self._micro_batches(following)

    def prefetch(self, step: int) -> None:
        if is_gpu(self._distributed.device):  # a CPU has no idle time to do it in
            self._prefetched = {step: self._micro_batches(step)}

    def in_parts(self, accumulate: int) -> "StreamFeed":
        """Return the same batches under another --accumulate."""
        return StreamFeed(self._stream, self.batch_size, self._distributed, accumulate, self._seed)

    def largest_part(self, accumulate: int) -> Any:
        """Return a batch as large as any micro-batch would be under another --accumulate."""
        count = math.ceil(self.batch_size / (self._distributed.size * accumulate))
        return self._stream.batch_at(self._seed, 1, range(count), self.batch_size, self._distributed.device)

    def _micro_batches(self, step: int) -> list[MicroBatch]:
        return [self._micro_batch(step, index) for index in range(self._accumulate)]

    def _micro_batch(self, step: int, index: int) -> MicroBatch:
        positions = self._own_positions[index]
        batch = self._stream.batch_at(self._seed, step, positions, self.batch_size, self._distributed.device)
        return MicroBatch(batch, len(positions) / self.batch_size, self._number(step, index))


def to_device(batch: Any, device: torch.device) -> Any:
    """Return a batch of any shape with its tensors on the device."""
    return send_to_device(batch, device, non_blocking=device.type == "cuda")


def count_examples(batch: Any) -> int:
    """Return the length of the first tensor in a batch of any shape, or 0."""
    if isinstance(batch, Tensor):
        return len(batch) if batch.ndim else 0
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, list | tuple):
        return next(filter(None, map(count_examples, batch)), 0)
    return 0
