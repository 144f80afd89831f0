"""A step's numbers, brought from the device and agreed between the processes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.storage.metrics_log import Row
from ddpm_trainer.training.decision import StopFlags


class StepTensors(NamedTuple):
    """This process's numbers of one step, still on the device."""

    scalars: dict[str, Tensor]
    """Its part of the loss and of the model's other scalars."""
    grad_norm: Tensor


@dataclass(frozen=True)
class StepMetrics:
    """The numbers of one step, which are the same on every process."""

    scalars: dict[str, float]
    """The loss and the model's other scalars, as means over the global batch."""
    grad_norm: float
    """Unscaled, and before clipping."""
    rates: dict[str, float]
    """The learning rates, under their names in the log."""

    @property
    def loss_is_finite(self) -> bool:
        return math.isfinite(self.scalars["loss"])

    @property
    def is_finite(self) -> bool:
        """Whether the update was applied. If not, all processes have skipped it together."""
        return self.loss_is_finite and math.isfinite(self.grad_norm)

    def row(self, step: int) -> Row:
        """Return the step's row of the log."""
        row: Row = {"step": step, **self.scalars, **self.rates, "grad_norm": self.grad_norm}
        if self.is_finite:
            return row
        return row | dict.fromkeys([*self.scalars, "grad_norm"]) | {"skipped": True}


def reduce_step(
    distributed: Distributed, tensors: StepTensors, rates: dict[str, float], flags: StopFlags
) -> tuple[StepMetrics, StopFlags]:
    """Return the metrics of the global batch and the flags of all processes, from this process's part of each.

    On a GPU, this is the step's one wait for the device.
    """
    scalars, grad_norm = tensors
    norm, *values = torch.stack([grad_norm.float(), *scalars.values()]).tolist()
    messages = distributed.gather((dict(zip(scalars, values, strict=True)), flags))
    names = [name for name in scalars if name != "step" and name not in rates]  # those keys of the log are ours
    means = {name: sum(part.get(name, 0.0) for part, _ in messages) for name in names}
    return StepMetrics(means, norm, rates), StopFlags.reduce_max(theirs for _, theirs in messages)
