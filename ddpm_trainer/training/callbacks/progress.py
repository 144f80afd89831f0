"""The progress bar, a line at each milestone, and in a notebook the grids as they come."""

import html
import sys
import time
from contextlib import ExitStack

from PIL import Image

from ddpm_trainer.core.console import ProgressBar, duration, say
from ddpm_trainer.report.page import data_url
from ddpm_trainer.storage.standing import RANKED_MEASURES
from ddpm_trainer.training.callbacks.base import Callback, StepRecord
from ddpm_trainer.training.run import Run

_SMOOTHING = 0.05  # the weight of the newest step in the figures on the bar
_STEPS_TO_ESTIMATE_FROM = 20

_SECONDS_BETWEEN_UPDATES = 0.5


class Progress(Callback):
    """Shows the person watching how the run is going."""

    def on_start(self, run: Run, closing: ExitStack) -> None:
        total, done = run.config.schedule.total_steps, run.state.step
        self._bar: NotebookView | ProgressBar = (
            NotebookView(total, done)
            if in_a_notebook()
            else closing.enter_context(ProgressBar("step", total, "step", done))
        )
        self._smoothed: dict[str, float] = {}
        self._first_step = run.state.step
        self._seconds_before = run.state.metadata.seconds
        self._has_estimated = run.estimated_seconds is not None

    def on_sample(self, run: Run, record: StepRecord) -> None:
        if record.grid and isinstance(self._bar, NotebookView):
            self._bar.show(record.grid, run.state.step)
        if record.milestone:
            values = {title: record.row.get(key) for key, title in RANKED_MEASURES.items()}
            measures = "".join(f", {title} {value:.4g}" for title, value in values.items() if value is not None)
            grid = f" and {run.folder.grid(run.state.metadata.milestone).name}" if record.grid else ""
            say(f"Step {run.state.step}{measures}: wrote {record.milestone}{grid}{self._time_left(run)}")

    def on_step(self, run: Run, record: StepRecord) -> None:
        for name in record.scalar_names:
            self._smooth(name, record.row[name])
        self._smooth("images/s", record.images_per_second)
        figures = [f"{name} {self._smoothed[name]:.4g}" for name in record.scalar_names if name in self._smoothed]
        figures += [f"lr {record.row['lr']:.2e}", f"{self._smoothed['images/s']:.0f} images/s"]
        self._bar.advance(1, ", ".join(figures))
        if not self._has_estimated and run.state.step - self._first_step == _STEPS_TO_ESTIMATE_FROM:
            self._has_estimated = True
            say(f"Step {run.state.step} of {run.config.schedule.total_steps}{self._time_left(run)}")

    def _time_left(self, run: Run) -> str:
        """Return the end of a line, from the pace of this launch's steps."""
        taken, to_take = run.state.step - self._first_step, run.config.schedule.total_steps - run.state.step
        if not taken or not to_take:
            return ""
        return f"; about {duration(to_take * (run.state.metadata.seconds - self._seconds_before) / taken)} left"

    def _smooth(self, name: str, value: float | None) -> None:
        if value is not None:
            earlier = self._smoothed.get(name, value)
            self._smoothed[name] = earlier + _SMOOTHING * (value - earlier)


def in_a_notebook() -> bool:
    """Return whether this process is the kernel of Jupyter, Colab or the like."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookView:
    """Two outputs of the cell, which are replaced in place. They are plain HTML, and need no widgets."""

    def __init__(self, total: int, done: int) -> None:
        from IPython.display import display

        self._total = total
        self._done = self._done_at_start = done
        self._start_time = time.monotonic()
        self._last_update_time = -_SECONDS_BETWEEN_UPDATES
        self._bar, self._grid = (display({"text/plain": ""}, raw=True, display_id=True) for _ in range(2))

    def advance(self, count: int, note: str) -> None:
        self._done += count
        now = time.monotonic()
        if now - self._last_update_time < _SECONDS_BETWEEN_UPDATES and self._done < self._total:
            return
        self._last_update_time = now
        seconds_left = (now - self._start_time) / (self._done - self._done_at_start) * (self._total - self._done)
        text = f"step {self._done}/{self._total}, {duration(seconds_left)} left, {note}"
        bar = f'<progress value="{self._done}" max="{self._total}"></progress> {html.escape(text)}'
        self._bar.update({"text/plain": text, "text/html": bar}, raw=True)

    def show(self, grid: Image.Image, step: int) -> None:
        text = f"Samples at step {step:,}"
        picture = f'<img src="{data_url(grid)}" alt="{text}" width="420" style="image-rendering: pixelated"><br>{text}'
        self._grid.update({"text/plain": text, "text/html": picture}, raw=True)
