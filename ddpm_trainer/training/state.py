"""What changes during a run, and so goes into a checkpoint. The rest follows from the config and the step."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddpm_trainer.config.run import RunConfig
from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.storage.checkpoints import Checkpoint, RunMetadata, from_plain, load_weights
from ddpm_trainer.training.ema import BufferSnapshot, PowerEma
from ddpm_trainer.training.health import Health, Streaks
from ddpm_trainer.training.metrics import StepMetrics
from ddpm_trainer.training.optimizers import Groups, effective_rate


@dataclass
class TrainState:
    """The model and all that trains it."""

    model: nn.Module
    groups: Groups
    """The optimizer's parameter groups, by name and in its order."""
    optimizer: Optimizer
    scheduler: LRScheduler | None
    """A library user's own, which then sets the learning rates in place of our schedule."""
    scaler: torch.amp.GradScaler
    ema: PowerEma | None
    """On the main process only."""
    step: int = 0
    metadata: RunMetadata = field(default_factory=RunMetadata)
    health: Health = field(default_factory=Health)

    def __post_init__(self) -> None:
        self._parameters = list(self.model.parameters())  # walking the modules at each step would show in a small one

    @property
    def streaks(self) -> Streaks:
        health = self.health
        last_good_step = self.step - health.high_streak
        # The first step after a change has the loss of the weights from before it.
        follow_a_change = health.changed_after is not None and last_good_step <= health.changed_after + 1
        return Streaks(self.metadata.streak, health.exploded_streak, health.high_streak, follow_a_change)

    def begin_step(self, step: int) -> None:
        """Enter a step, and remember the model's buffers in case its update is skipped."""
        self.step = step
        self._buffers_before_step = BufferSnapshot(self.model)

    def set_learning_rates(self, rates: Mapping[str, float]) -> None:
        """Give each group that trains its learning rate, unless a user's scheduler does that."""
        if self.scheduler is not None:
            return
        # A frozen group gets one too, since adaptive optimizers read the first group's, frozen or not.
        first_rate = next(iter(rates.values()))
        for name, group in zip(self.groups, self.optimizer.param_groups, strict=True):
            group["lr"] = rates.get(name, first_rate)

    def learning_rates_for_log(self, trained_groups: Collection[str]) -> dict[str, float]:
        """Return the learning rates in force, under their names in the log. A frozen group's is 0."""
        groups = zip(self.groups, self.optimizer.param_groups, strict=True)
        in_force = {name: float(group["lr"]) if name in trained_groups else 0.0 for name, group in groups}
        logged = {"lr": in_force[next(iter(trained_groups))]}
        if len(in_force) > 1:
            logged |= {f"lr/{name}": rate for name, rate in in_force.items()}
        if (effective := effective_rate(self.optimizer.param_groups[0])) is not None:
            logged["lr_effective"] = effective
        return logged

    def keep_gradients_of(self, groups: Collection[str]) -> list[nn.Parameter]:
        """Drop the gradients of all other groups, and return the parameters that still have one."""
        kept = []
        for name, parameters in self.groups.items():
            for parameter in parameters:
                if name not in groups:
                    parameter.grad = None  # at a rate of zero, momentum and decay would still move it
                elif parameter.grad is not None:
                    kept.append(parameter)
        if not kept:
            raise TrainerError("The loss does not depend on any parameter that is being trained.")
        return kept

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def restore_buffers(self) -> None:
        """Undo what the step's forward passes did to running statistics and the like."""
        self._buffers_before_step.restore()

    def skip_update(self, metrics: StepMetrics) -> None:
        """Undo what the step's forward passes did, and count the skip. The step and its examples stay used up."""
        scaler_is_finding_its_scale = metrics.loss_is_finite and self.scaler.get_scale() > 1
        self.restore_buffers()
        self.scaler.update()  # which backs off if unscaling found an overflow
        self.zero_grad()
        self.metadata.skipped += 1
        if not scaler_is_finding_its_scale:
            self.metadata.streak += 1
            self.health = self.health.after_skip()

    def judge_step(self, metrics: StepMetrics, config: RunConfig) -> None:
        """Judge the step's loss, and step a user's scheduler, whether or not the update was skipped."""
        if metrics.is_finite:
            self.metadata.streak = 0
        if metrics.loss_is_finite and not self.metadata.streak:  # also if the fp16 scaler skipped the update
            self.health = self.health.after_loss(metrics.scalars["loss"], config.update.max_loss_rise)
        if self.step in config.schedule.phase_ends[:-1]:
            self.health = self.health.in_new_phase()
        if self.scheduler:
            self.scheduler.step()

    def ema_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the model has its EMA weights and is in evaluation mode."""
        if self.ema is None:
            raise TrainerError("Only the main process keeps the moving average.")
        return self.ema.swapped_in(self.model)

    def is_finite(self) -> bool:
        """Return whether all trained weights and their EMA are finite."""
        tensors = self.changing_tensors()
        return bool(torch.stack([tensor.isfinite().all() for tensor in tensors["weights"] + tensors["EMA"]]).all())

    def changing_tensors(self) -> dict[str, list[Tensor]]:
        """Return all the tensors that a step may change, by kind."""
        kinds: dict[str, list[Tensor]] = defaultdict(list)
        kinds["weights"] = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        kinds["EMA"] = list(self.ema.ema_model.parameters()) if self.ema is not None else []
        kinds["buffers"] = list(self.model.buffers())
        for moments in self.optimizer.state.values():
            for name, value in moments.items():
                if isinstance(value, Tensor):
                    kinds[f"optimizer's {name}"].append(value)
        return kinds

    def weights(self) -> Checkpoint:
        """Return the part of a checkpoint that `load_weights` reads. The tensors are not copies."""
        return {"model": self.model.state_dict(), "ema": self.ema.state_dict() if self.ema is not None else None}

    def state_dict(self) -> Checkpoint:
        """Return a checkpoint, but for its settings and the loader's state."""
        return {
            "step": self.step,
            **self.weights(),
            "opt": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict() or None,
            "scheduler": self.scheduler.state_dict() if self.scheduler else None,
            "run": asdict(self.metadata),
            "health": asdict(self.health),
        }

    def load_weights(self, checkpoint: Checkpoint, source: Path) -> None:
        """Load the model and its EMA. `source` is for messages."""
        load_weights(self.model, from_plain(checkpoint["model"]), source)
        if self.ema is not None:
            try:
                self.ema.restore(checkpoint["ema"])
            except KeyError as error:
                raise TrainerError(f"{error} is trainable now, and was frozen in {source}.") from error

    def load(self, checkpoint: Checkpoint, source: Path) -> None:
        """Load everything. `source` is for messages."""
        self.load_weights(checkpoint, source)
        try:
            self.optimizer.load_state_dict(from_plain(checkpoint["opt"]))
        except ValueError as error:
            raise TrainerError(f"The optimizer in {source} has other parameter groups: {first_line(error)}.") from error
        _match_layouts(self.optimizer)
        if self.scheduler and checkpoint.get("scheduler"):
            self.scheduler.load_state_dict(from_plain(checkpoint["scheduler"]))
        if self.scaler.is_enabled() and checkpoint["scaler"]:  # the precision may have changed
            self.scaler.load_state_dict(checkpoint["scaler"])
        self.step = checkpoint["step"]
        self.metadata = RunMetadata(**checkpoint["run"])
        self.health = Health(**checkpoint["health"])


def _match_layouts(optimizer: Optimizer) -> None:
    """Lay each moment out in memory as its parameter is.

    A fused kernel walks through memory, and the model may have been saved in another memory format.
    """
    fused = [parameter for group in optimizer.param_groups if group.get("fused") for parameter in group["params"]]
    for parameter in fused:
        moments = optimizer.state.get(parameter, {})
        for name, moment in moments.items():
            if isinstance(moment, Tensor) and moment.ndim > 1 and moment.stride() != parameter.stride():
                moments[name] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)
