"""The progress bar, and a line at each milestone."""

from contextlib import ExitStack

from ddpm_trainer.core.console import ProgressBar, say
from ddpm_trainer.storage.retention import RANKED_MEASURES
from ddpm_trainer.training.callbacks.base import Callback, StepRecord
from ddpm_trainer.training.run import Run

_SMOOTHING = 0.05  # the weight of the newest step in the figures on the bar


class Progress(Callback):
    """Shows the person watching how the run is going."""

    def on_start(self, run: Run, closing: ExitStack) -> None:
        self._bar = closing.enter_context(ProgressBar("step", run.config.schedule.total_steps, "step", run.state.step))
        self._smoothed: dict[str, float] = {}

    def on_sample(self, run: Run, record: StepRecord) -> None:
        if record.milestone:
            values = {title: record.row.get(key) for key, title in RANKED_MEASURES.items()}
            measures = "".join(f", {title} {value:.4g}" for title, value in values.items() if value is not None)
            grid = f" and {run.folder.grid(run.state.metadata.milestone).name}" if record.grid else ""
            say(f"Step {run.state.step}{measures}: wrote {record.milestone}{grid}")

    def on_step(self, run: Run, record: StepRecord) -> None:
        for name in record.scalar_names:
            self._smooth(name, record.row[name])
        self._smooth("images/s", record.images_per_second)
        figures = [f"{name} {self._smoothed[name]:.4g}" for name in record.scalar_names if name in self._smoothed]
        figures += [f"lr {record.row['lr']:.2e}", f"{self._smoothed['images/s']:.0f} images/s"]
        self._bar.advance(1, ", ".join(figures))

    def _smooth(self, name: str, value: float | None) -> None:
        if value is not None:
            earlier = self._smoothed.get(name, value)
            self._smoothed[name] = earlier + _SMOOTHING * (value - earlier)
