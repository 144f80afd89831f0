"""How long a step takes, measured on a copy so that the run itself is untouched."""

import copy
import statistics
import time

import torch

from ddpm_trainer.config.launch import LaunchSpec
from ddpm_trainer.config.update import UpdateOptions, resolve_ema
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.process import set_up_for_training
from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.training.ema import PowerEma
from ddpm_trainer.training.feeds import Feed
from ddpm_trainer.training.loop import train_step
from ddpm_trainer.training.replica import Replica, explaining_memory_errors
from ddpm_trainer.training.state import TrainState

_SECONDS_PER_MINUTE = 1.0  # of timing, for each minute of the run
_LEAST_SECONDS = 3.0
_MOST_SECONDS = 30.0
_FEWEST_STEPS = 2  # the first is slow, and does not count

_HARMLESS_RATE = 1e-6
_ANY_MAX_NORM = 1.0


def seconds_to_spend(minutes: float | None) -> float:
    """Return how long to time steps for. A long run gets longer, so that a brief stall cannot halve it."""
    return min(max(_SECONDS_PER_MINUTE * (minutes or 0), _LEAST_SECONDS), _MOST_SECONDS)


def time_steps(state: TrainState, feed: Feed, distributed: Distributed, launch: LaunchSpec, seconds: float) -> float:
    """Return the slowest process's mean seconds per step. It leaves out the exchange of gradients, and compiling."""
    with (
        set_up_for_training(distributed.device, launch.threads, deterministic=launch.deterministic),
        explaining_memory_errors(launch.accumulate),
    ):
        micro_batches = feed.peek()
        twin = _copy_of(state, distributed.device)
        ema = PowerEma(twin.model, resolve_ema(UpdateOptions()))
        replica = Replica(twin.model, distributed, seed=0, precision=launch.precision, compiled=False)
        times: list[float] = []
        # All processes take the same number of steps, since a model may communicate.
        while all(distributed.gather(len(times) < _FEWEST_STEPS or sum(times[1:]) < seconds)):
            began = time.perf_counter()
            twin.begin_step(len(times) + 1)
            twin.set_learning_rates(dict.fromkeys(twin.groups, _HARMLESS_RATE))
            _, grad_norm = train_step(replica, twin, micro_batches, twin.groups, _ANY_MAX_NORM)
            float(grad_norm)  # waits for the device, as a real step does
            twin.optimizer.step()
            twin.model.zero_grad()
            ema.update()
            times.append(time.perf_counter() - began)
    return max(distributed.gather(statistics.mean(times[1:])))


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
