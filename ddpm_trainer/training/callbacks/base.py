"""The events of a run. Unlike `Hook`, this interface is private, and sees the whole run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from ddpm_trainer.core.console import warn
from ddpm_trainer.errors import first_line
from ddpm_trainer.storage.metrics_log import Row
from ddpm_trainer.training.run import Run


@dataclass
class StepRecord:
    """What a step has produced. A callback sees what those before it have added."""

    row: Row = field(default_factory=dict)
    """As it is in the log."""
    scalar_names: list[str] = field(default_factory=list)
    """The keys in the row that the model returned."""
    images_per_second: float = 0.0
    milestone: Path | None = None
    """The checkpoint, if the step was saved as a milestone."""
    grid: Image.Image | None = None


class Callback:
    """Something that watches a run from the main process. The methods stand in the order in which they are called."""

    def announce(self, run: Run) -> None:
        """Say what this adds to the plan. A dry run calls only this."""

    def on_start(self, run: Run, closing: ExitStack) -> None:
        """Begin a launch, with the run folder locked and tidied. `closing` ends with the launch."""

    def measure(self, run: Run) -> dict[str, float]:
        """Return numbers for a milestone's row of the log, where they get the prefix "val/"."""
        return {}

    def before_milestone_save(self, run: Run) -> None:
        """Note something in the run's metadata, which already has the milestone's number."""

    def on_sample(self, run: Run, record: StepRecord) -> None:
        """Do slow work after a milestone or a preview has been saved. This is left out after a stop signal."""

    def on_step(self, run: Run, record: StepRecord) -> None:
        """See each step, once all else about it is done."""


@contextmanager
def warning_of_failure(work: str) -> Iterator[None]:
    """Turn any error into a warning. Watching a run must not end it."""
    try:
        yield
    except Exception as error:
        warn(f"{work} failed, and the run goes on: {first_line(error)}")
