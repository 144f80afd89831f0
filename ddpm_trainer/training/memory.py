"""Running out of memory: a message in place of the error, with a setting that has been tried."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch

from ddpm_trainer.config.launch import LaunchSpec
from ddpm_trainer.core.devices import is_gpu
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


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


@contextmanager
def explaining_memory_errors(
    state: TrainState, feed: Feed, distributed: Distributed, launch: LaunchSpec
) -> Iterator[None]:
    """Turn running out of memory into a message that names a way to need less."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # they hold the failed step's activations
        raise TrainerError(f"Out of memory. {_advice(state, feed, distributed, launch)}") from error


def _advice(state: TrainState, feed: Feed, distributed: Distributed, launch: LaunchSpec) -> str:
    if not isinstance(feed, StreamFeed):
        return f"Halve the loader's batch size and give accumulate={2 * launch.accumulate}, for the same step in parts."
    most = feed.batch_size // distributed.size  # at which a micro-batch is one example
    accumulate = launch.accumulate
    while accumulate < most:
        accumulate = min(2 * accumulate, most)
        if not is_gpu(distributed.device):  # where a trial could make the system kill some other process
            return f"Try --accumulate {accumulate}, which takes the same batch in smaller parts, or {_OTHER_WAYS}."
        if _fits(state, partial(feed.largest_part, accumulate), distributed, launch):
            return f"Give --accumulate {accumulate}, which takes the same batch in smaller parts, and fits in a trial."
    return f"Even the smallest micro-batch does not fit. Try {_OTHER_WAYS}."


def _fits(state: TrainState, read_batch: Callable[[], Any], distributed: Distributed, launch: LaunchSpec) -> bool:
    """Return whether a micro-batch goes forward and backward twice, beside all that an update needs."""
    state.model.zero_grad()
    replica = Replica(state.model, distributed, seed=0, precision=launch.precision, compiled=False)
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
