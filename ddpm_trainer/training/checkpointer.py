"""What the main process makes of each step: the log, checkpoints, grids and the progress bar."""

import math
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from PIL import Image

from ddpm_trainer.core.console import ProgressBar, say, warn
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.report.page import write_report
from ddpm_trainer.storage.checkpoints import write_checkpoint
from ddpm_trainer.storage.metrics_log import MetricsLog, Row, with_nulls
from ddpm_trainer.storage.retention import prune
from ddpm_trainer.storage.run_folder import RunFolder
from ddpm_trainer.training.loggers import Trackers
from ddpm_trainer.training.setup import Setup
from ddpm_trainer.training.state import State
from ddpm_trainer.training.validator import Validator, warning_of_failure

_MEASURES = {"val/frechet": "Frechet distance", "val/loss": "held-out loss"}  # the first there is decides the best
_SMOOTHING = 0.05  # of the figures on the bar


class Checkpointer:
    def __init__(self, state: State, folder: RunFolder, setup: Setup, observer: Validator, closing: ExitStack) -> None:
        self._state, self._folder, self._settings, self._observer = state, folder, setup.output, observer
        self._journal = MetricsLog(folder.log)
        closing.callback(self._journal.close)
        self._trackers = Trackers(setup.output, folder.path, state)
        closing.callback(self._trackers.close)
        self._bar = closing.enter_context(ProgressBar("step", setup.plan.total, "step", state.step))
        self._guide_until = setup.plan.total * setup.guide_share
        self._smoothed: dict[str, float] = {}
        self._last_save, self._has_warned = time.monotonic(), False
        self.last_good: Path | None = None

    @property
    def save_is_due(self) -> bool:
        return 0 < 60 * self._settings.save_minutes < time.monotonic() - self._last_save

    def log(self, row: Row, milestone: bool) -> Row:
        row = with_nulls(row | self._observer.measure() if milestone else row)
        self._journal.write(row)
        best = self._state.record.best
        for name in (name for name in _MEASURES if row.get(name) is not None):
            best[name] = min(best.get(name, [math.inf]), [row[name], self._state.record.milestone + 1])
        return row

    def save(self, loaders: list[Any], as_milestone: bool) -> Path:
        state, record = self._state, self._state.record
        if not state.is_finite():
            raise TrainerError(
                f"The weights are not finite at step {state.step}, and were not saved. {self.way_back()}"
            )
        record.milestone += as_milestone
        if as_milestone and self._guide_until and (state.step <= self._guide_until or not record.guide):
            record.guide = record.milestone
        path = self._folder.milestone(record.milestone) if as_milestone else self._folder.rolling_save
        self._journal.sync()  # so that no checkpoint is ever ahead of the log
        write_checkpoint(path, state.checkpoint() | {"loader": loaders})
        if as_milestone:
            self._folder.rolling_save.unlink(missing_ok=True)
        if as_milestone and self._settings.keep:
            best = next((record.best[name][1] for name in _MEASURES if name in record.best), None)
            prune(self._folder, record, self._settings.keep, best if self._settings.keep_best else None)
        self.last_good, self._last_save = path, time.monotonic()
        return path

    def way_back(self) -> str:
        place = f"The last good checkpoint is {self.last_good}" if self.last_good else "Nothing had been saved"
        return f"{place}. Check the data, or try a lower --lr."

    def draw_preview(self) -> Image.Image | None:
        return self._observer.draw(self._folder.preview(self._state.step))

    def present_milestone(self, row: Row) -> Image.Image | None:
        """Write the grid and the report, and say so."""
        number = self._state.record.milestone
        grid = self._observer.draw(self._folder.grid(number))
        measures = "".join(
            f", {title} {row[name]:.4g}" for name, title in _MEASURES.items() if row.get(name) is not None
        )
        drawn = f" and {self._folder.grid(number).name}" if grid else ""
        say(f"Step {self._state.step}{measures}: wrote {self._folder.milestone(number)}{drawn}")
        self.write_report()
        return grid

    def write_report(self) -> None:
        with warning_of_failure("Writing the report"):
            warning = write_report(self._folder, self._state.settings, self._state.step)
            if warning and not self._has_warned:
                self._has_warned = True
                warn(warning)

    def show(self, row: Row, scalars: list[str], images_per_second: float, grid: Image.Image | None) -> None:
        self._trackers.log(row | {"images_per_second": images_per_second}, grid)
        for name, value in (*((name, row[name]) for name in scalars), ("images/s", images_per_second)):
            if value is not None:
                earlier = self._smoothed.get(name, value)
                self._smoothed[name] = earlier + _SMOOTHING * (value - earlier)
        figures = [f"{name} {self._smoothed[name]:.4g}" for name in scalars if name in self._smoothed]
        self._bar.advance(1, ", ".join([*figures, f"lr {row['lr']:.2e}", f"{self._smoothed['images/s']:.0f} images/s"]))
