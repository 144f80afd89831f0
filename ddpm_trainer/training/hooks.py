from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ddpm_trainer.training.trainer import Trainer


class Hook:
    """Subclass this and override what you need. In every method, `trainer.step` is the step under way.

    An exception in a hook ends the run. A step's checkpoint is written before its `on_` methods are called.
    """

    def before_step(self, trainer: "Trainer") -> None:
        """On every process, with the gradients clipped and about to be applied. Not on a skipped update."""

    def after_step(self, trainer: "Trainer") -> None:
        """On every process, after the optimizer and before the moving average. Not on a skipped update."""

    def on_milestone(self, trainer: "Trainer", number: int, checkpoint: Path) -> None:
        """On the main process, after the checkpoint and any grid. A kill just before it skips the call."""

    def on_log(self, trainer: "Trainer", row: Mapping[str, Any]) -> None:
        """On the main process, with each step's row of metrics.jsonl."""
