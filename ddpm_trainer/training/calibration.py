"""How long a step takes, measured on a copy so that the run itself is untouched."""

import copy
import statistics
import time

import torch
from torch import nn
from torch.optim import Optimizer

from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.training.ema import PowerEma
from ddpm_trainer.training.feeds import MicroBatches
from ddpm_trainer.training.optimizers import Groups
from ddpm_trainer.training.replica import Loss, Updater

_SECONDS = 3.0
_FEWEST_STEPS = 2


def seconds_to_spend(minutes: float | None) -> float:
    """A second for each minute of the run, within bounds, so that a brief stall cannot halve a long run."""
    return _SECONDS * min(max((minutes or 0) / 3, 1), 10)


def seconds_per_step(
    model: nn.Module,
    optimizer: Optimizer,
    groups: Groups,
    batches: MicroBatches,
    distributed: Distributed,
    precision: str,
    seconds: float,
) -> float:
    """The slowest process's mean. It leaves out the exchange of gradients, and compiling."""
    frozen = {id(each): each for each in model.parameters() if not each.requires_grad}  # shared with the copy
    try:
        model, optimizer, groups = copy.deepcopy((model, optimizer, groups), frozen)
    except (TypeError, RuntimeError) as error:
        raise TrainerError(
            f"Timing needs a copy of the model, which failed: {first_line(error)}. Give steps."
        ) from error
    for group in optimizer.param_groups:
        group["lr"] = 1e-6
    unscaled = torch.amp.GradScaler(distributed.device.type, enabled=False)
    updater = Updater(Loss(model.train(), distributed, precision, compiled=False), optimizer, groups, unscaled)
    ema = PowerEma(model, ceiling=0.99, power=1)
    times: list[float] = []
    while all(distributed.gather(len(times) < _FEWEST_STEPS or sum(times[1:]) < seconds)):  # a model may communicate
        began = time.perf_counter()
        updater.accumulate(0, len(times), batches, distributed)
        float(updater.clip(groups, 1.0))  # waits for the device, as a real step does
        updater.apply()
        ema.update()
        times.append(time.perf_counter() - began)
    return max(distributed.gather(statistics.mean(times[1:])))
