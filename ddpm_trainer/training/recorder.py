"""What the main process makes of each step: the log, checkpoints, grids and the progress bar."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from PIL import Image

from ddpm_trainer.checkpoints import write_checkpoint
from ddpm_trainer.console import ProgressBar, say
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.run_folder import RunFolder
from ddpm_trainer.training.housekeeping import prune
from ddpm_trainer.training.journal import Journal, Row
from ddpm_trainer.training.settings import OutputSettings
from ddpm_trainer.training.state import State
from ddpm_trainer.training.trackers import Trackers

_SMOOTHING = 0.05  # of the figures on the bar


class Recorder:
    def __init__(self, state: State, folder: RunFolder, settings: OutputSettings, total: int, closing: ExitStack):
        self._state, self._folder, self._settings = state, folder, settings
        self.journal = Journal(folder.log)
        closing.callback(self.journal.close)
        self._trackers = Trackers(settings, folder.path, state)
        closing.callback(self._trackers.close)
        self._bar = closing.enter_context(ProgressBar("step", total, "step", state.step))
        self._smoothed: dict[str, float] = {}
        self._last_save = time.monotonic()
        self.last_good: Path | None = None

    @property
    def save_is_due(self) -> bool:
        return 0 < 60 * self._settings.save_minutes < time.monotonic() - self._last_save

    def save(self, loaders: list[Any], as_milestone: bool) -> Path:
        state, record = self._state, self._state.record
        if not state.is_finite():
            raise TrainerError(
                f"The weights are not finite at step {state.step}, and were not saved. {self.way_back()}"
            )
        record.milestone += as_milestone
        path = self._folder.milestone(record.milestone) if as_milestone else self._folder.rolling_save
        self.journal.sync()  # so that no checkpoint is ever ahead of the log
        write_checkpoint(path, state.checkpoint() | {"loader": loaders})
        if as_milestone:
            self._folder.rolling_save.unlink(missing_ok=True)
            prune(self._folder, record.first_own_milestone, record.milestone, self._settings.keep)
        self.last_good, self._last_save = path, time.monotonic()
        return path

    def way_back(self) -> str:
        place = f"The last good checkpoint is {self.last_good}" if self.last_good else "Nothing had been saved"
        return f"{place}. Check the data, or try a lower --lr."

    def announce_milestone(self, row: Row, paths: list[Path]) -> None:
        held_out = f", held-out loss {row['val/loss']:.4f}" if row.get("val/loss") is not None else ""
        say(f"Step {row['step']}{held_out}: wrote {' and '.join(str(path) for path in paths if path.exists())}")

    def show(self, row: Row, scalars: list[str], images_per_second: float, grid: Image.Image | None) -> None:
        self._trackers.log(row | {"images_per_second": images_per_second}, grid)
        for name, value in (*((name, row[name]) for name in scalars), ("images/s", images_per_second)):
            if value is not None:
                earlier = self._smoothed.get(name, value)
                self._smoothed[name] = earlier + _SMOOTHING * (value - earlier)
        figures = [f"{name} {self._smoothed[name]:.4g}" for name in scalars if name in self._smoothed]
        self._bar.advance(1, ", ".join([*figures, f"lr {row['lr']:.2e}", f"{self._smoothed['images/s']:.0f} images/s"]))
