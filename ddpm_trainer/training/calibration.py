"""How long a step takes, measured on a copy so that the run itself is untouched."""

import copy
import statistics
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import repeat

import torch

from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.config.update import UpdateOptions
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.process import set_up_for_training
from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.training.capture import CHECKED_STEPS, captured_if_asked
from ddpm_trainer.training.ema import PowerEma
from ddpm_trainer.training.feeds import Feed, StreamFeed
from ddpm_trainer.training.loop import train_step
from ddpm_trainer.training.memory import explaining_memory_errors
from ddpm_trainer.training.replica import Replica
from ddpm_trainer.training.state import TrainState
from ddpm_trainer.training.updaters import choose_updater

_SECONDS_PER_MINUTE = 3.0  # of timing, for each minute of the run
_LEAST_SECONDS = 3.0
_MOST_SECONDS = 30.0
_SETTLING_SHARE = 0.25  # of the timed steps, in which the allocator and the threads adapt

_HARMLESS_RATE = 1e-6
_ANY_MAX_NORM = 1.0


def seconds_to_spend(minutes: float | None) -> float:
    """Return how long to time steps for. A long run gets longer, so that a brief stall cannot halve it."""
    return min(max(_SECONDS_PER_MINUTE * (minutes or 0), _LEAST_SECONDS), _MOST_SECONDS)


def time_steps(state: TrainState, feed: Feed, distributed: Distributed, launch: LaunchOptions, seconds: float) -> float:
    """Return the slowest process's mean seconds per step. It leaves out the exchange of gradients.

    The step is compiled and captured as the run's will be. The time that it takes to do so is not counted.
    """
    with (
        set_up_for_training(distributed.device, launch.threads, deterministic=launch.deterministic),
        explaining_memory_errors(state, feed, distributed, launch),
    ):
        twin = _copy_of(state, distributed.device)
        with _off_the_device(state):
            twin.ema = PowerEma(twin.model, UpdateOptions())
            try:
                times = _times_of_steps(twin, feed, distributed, launch, seconds)
            finally:
                vars(twin).clear()  # which frees the copy before the original comes back, whoever still refers to it
    return max(distributed.gather(statistics.mean(times)))


def _times_of_steps(
    twin: TrainState, feed: Feed, distributed: Distributed, launch: LaunchOptions, seconds: float
) -> list[float]:
    # A stream makes its batch anew for each step, as in the run. It is always the first one, since another shape
    # would start a compiler or a search for kernels.
    batches = iter(feed.peek, None) if isinstance(feed, StreamFeed) else repeat(feed.peek())
    replica = Replica(twin.model, distributed, seed=0, precision=launch.mixed_precision, compiled=launch.compile)
    updater = choose_updater(twin, distributed)
    take_step = captured_if_asked(partial(train_step, replica, updater, _ANY_MAX_NORM), launch, replica, updater)
    # The first step is slow, a module that has set up its state by then is compiled again, and a graph is checked.
    untimed = 1 + launch.compile + CHECKED_STEPS * launch.capture
    times: list[float] = []
    # All processes take the same number of steps, since a model may communicate.
    while all(distributed.gather(len(times) <= untimed or sum(times[untimed:]) < seconds)):
        began = time.perf_counter()
        updater.begin_step(len(times) + 1, dict.fromkeys(twin.groups, _HARMLESS_RATE))
        tensors = take_step(next(batches), twin.groups)
        feed.prefetch(1)
        float(tensors.grad_norm)  # waits for the device, as a real step does
        twin.model.zero_grad()  # in case the step was not finite
        times.append(time.perf_counter() - began)
    timed = times[untimed:]
    return timed[int(_SETTLING_SHARE * len(timed)) :]


@contextmanager
def _off_the_device(state: TrainState) -> Iterator[None]:
    """Keep the trained weights and their EMA on the CPU meanwhile, so that timing needs no more room than training."""
    kinds = state.changing_tensors()
    homes = [(tensor, tensor.device) for tensor in kinds["weights"] + kinds["EMA"]]
    for tensor, _ in homes:
        tensor.data = tensor.data.cpu()
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # they hold the memory that the weights need to come back to
        raise
    finally:
        for tensor, device in homes:
            tensor.data = tensor.data.to(device)


def _copy_of(state: TrainState, device: torch.device) -> TrainState:
    """Return a copy of the model and its optimizer. It shares the frozen parameters, which may be gigabytes."""
    frozen = {id(parameter): parameter for parameter in state.model.parameters() if not parameter.requires_grad}
    try:
        model, groups, optimizer = copy.deepcopy((state.model, state.groups, state.optimizer), frozen)
    except (TypeError, RuntimeError) as error:
        raise TrainerError(
            f"Timing needs a copy of the model, which failed: {first_line(error)}. Give steps."
        ) from error
    no_scaling = torch.amp.GradScaler(device.type, enabled=False)
    return TrainState(model, groups, optimizer, scheduler=None, scaler=no_scaling, ema=None)
