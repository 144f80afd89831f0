"""Everything that a checkpoint holds. The rest of a run follows from its settings and its step."""

import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddpm_trainer.config.section import Values
from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.storage.checkpoints import Checkpoint, from_plain, load_weights
from ddpm_trainer.training.ema import PowerEma


@dataclass
class RunMetadata:
    """A checkpoint's `run` entry."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    """Names the run to trackers."""
    milestone: int = 0
    """The number of the latest."""
    first_own_milestone: int = 1
    """Earlier ones were written elsewhere or by another trainer, and are never pruned."""
    best: dict[str, list[float]] = field(default_factory=dict)
    """For each held-out measure, its lowest value and the milestone that had it."""
    guide: int = 0
    """The early milestone that outlives --keep, if the model has a use for one."""
    origin: str | None = None
    """The request to go back that this line of checkpoints has already carried out."""
    seconds: float = 0.0
    """Spent in steps."""
    skipped: int = 0
    streak: int = 0
    changes: list[str] = field(default_factory=list)


@dataclass
class State:
    model: nn.Module
    optimizer: Optimizer
    scheduler: LRScheduler | None
    scaler: torch.amp.GradScaler
    ema: PowerEma | None
    """On the main process only."""
    settings: Values
    step: int = 0
    record: RunMetadata = field(default_factory=RunMetadata)

    def checkpoint(self) -> Checkpoint:
        assert self.ema is not None
        return {
            "step": self.step,
            "model": self.model.state_dict(),
            "opt": self.optimizer.state_dict(),
            "ema": self.ema.state_dict(),
            "scaler": self.scaler.state_dict() or None,
            "scheduler": self.scheduler.state_dict() if self.scheduler else None,
            "settings": self.settings,
            "run": asdict(self.record),
        }

    def load_weights(self, checkpoint: Checkpoint, source: Path) -> None:
        load_weights(self.model, from_plain(checkpoint["model"]), source)
        if self.ema is not None:
            try:
                self.ema.restore(checkpoint["ema"])
            except KeyError as error:
                raise TrainerError(f"{error} is trainable now, and was frozen in {source}.") from error

    def load(self, checkpoint: Checkpoint, source: Path) -> None:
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
        self.step, self.record = checkpoint["step"], RunMetadata(**checkpoint["run"])

    def is_finite(self) -> bool:
        averages = self.ema.ema_model.parameters() if self.ema is not None else ()
        trained = (each for each in self.model.parameters() if each.requires_grad)
        return all(bool(tensor.isfinite().all()) for tensor in (*trained, *averages))


def _match_layouts(optimizer: Optimizer) -> None:
    """A fused kernel walks through memory, and the model may have been saved in another memory format."""
    for group in (group for group in optimizer.param_groups if group.get("fused")):
        for parameter in group["params"]:
            moments = optimizer.state.get(parameter, {})
            for name, moment in moments.items():
                if isinstance(moment, Tensor) and moment.ndim > 1 and moment.stride() != parameter.stride():
                    moments[name] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)
