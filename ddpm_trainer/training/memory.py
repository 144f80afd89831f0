"""Whether a step fits in memory, by trying one: to choose --accumulate, and to advise when memory has run out."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch

from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.training.ema import BufferSnapshot
from ddpm_trainer.training.feeds import Feed, StreamFeed
from ddpm_trainer.training.replica import Replica
from ddpm_trainer.training.state import TrainState

_SIGNS = (
    "out of memory",  # CUDA and MPS
    "can't allocate memory",  # the CPU
    "not enough memory",  # the CPU under Windows
    "_ALLOC_FAILED",  # cuBLAS and cuDNN
)
_MOMENTS = 2  # copies of the weights that an optimizer makes at its first step
_OTHER_WAYS = "--activation-checkpointing, a smaller --image-size or a smaller network"
_NOTHING_FITS = f"Even the smallest micro-batch does not fit. Try {_OTHER_WAYS}."


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


@contextmanager
def explaining_memory_errors(
    state: TrainState, feed: Feed, distributed: Distributed, launch: LaunchOptions
) -> Iterator[None]:
    """Turn running out of memory into a message that names a way to need less."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # they hold the failed step's activations
        raise TrainerError(f"Out of memory. {_advice(state, feed, distributed, launch)}") from error


def accumulation_that_fits(state: TrainState, feed: Feed, distributed: Distributed, launch: LaunchOptions) -> int:
    """Return the fewest micro-batches, by doubling, in which a real step fits every GPU. The batch stays the same."""
    if not isinstance(feed, StreamFeed) or distributed.gpu_memory is None:
        return launch.accumulate
    fitting = distributed.gather(_first_that_fits(state, feed, distributed, launch, launch.accumulate))
    if None in fitting:
        raise TrainerError(f"Out of memory. {_NOTHING_FITS}")
    if (accumulate := max(filter(None, fitting))) != launch.accumulate:
        distributed.say(f"Memory: a batch of {feed.batch_size} fits with --accumulate {accumulate}")
    return accumulate


def _advice(state: TrainState, feed: Feed, distributed: Distributed, launch: LaunchOptions) -> str:
    if not isinstance(feed, StreamFeed):
        return f"Halve the loader's batch size and give accumulate={2 * launch.accumulate}, for the same step in parts."
    more = min(2 * launch.accumulate, feed.batch_size // distributed.size)
    if more <= launch.accumulate:
        return _NOTHING_FITS
    if distributed.gpu_memory is None:  # where a trial could make the system kill some other process
        return f"Try --accumulate {more}, which takes the same batch in smaller parts, or {_OTHER_WAYS}."
    if fitting := _first_that_fits(state, feed, distributed, launch, more):
        return f"Give --accumulate {fitting}, which takes the same batch in smaller parts, and fits in a trial."
    return _NOTHING_FITS


def _first_that_fits(
    state: TrainState, feed: StreamFeed, distributed: Distributed, launch: LaunchOptions, accumulate: int
) -> int | None:
    most = feed.batch_size // distributed.size  # at which a micro-batch is one example
    while not _fits(state, partial(feed.largest_part, accumulate), distributed, launch):
        if accumulate >= most:
            return None
        accumulate = min(2 * accumulate, most)
    return accumulate


def _fits(state: TrainState, read_batch: Callable[[], Any], distributed: Distributed, launch: LaunchOptions) -> bool:
    """Return whether a micro-batch goes forward and backward twice, beside all that an update needs."""
    state.model.zero_grad()
    replica = Replica(state.model, distributed, seed=0, precision=launch.mixed_precision, compiled=False)
    buffers = BufferSnapshot(state.model)
    copies = 1 if state.optimizer.state else 1 + _MOMENTS  # the one is for the optimizer's temporaries
    try:
        _ballast = [torch.empty_like(weight) for _ in range(copies) for weight in chain(*state.groups.values())]
        batch = read_batch()
        for _ in range(2):  # the second has the first one's gradient beside it
            replica.forward(batch)["loss"].backward()
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return False
    finally:
        state.model.zero_grad()
        buffers.restore()
    return True
