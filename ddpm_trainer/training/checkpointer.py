"""Saving a run: milestones, the rolling save, and pruning that always leaves the last healthy checkpoint.

A step's loss is that of the weights before its update. So a new checkpoint is on trial until a later step has a usual
loss, and only then takes the place of the last healthy one.
"""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

from ddpm_trainer.core.console import warn
from ddpm_trainer.core.files import explaining_write_errors, give_second_name, remove
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.checkpoints import write_checkpoint
from ddpm_trainer.storage.metrics_log import MetricsLog
from ddpm_trainer.storage.retention import Saved, last_healthy_before, prune
from ddpm_trainer.storage.standing import LONGEST_SPIKE, write_divergence
from ddpm_trainer.training.run import Run


class Checkpointer:
    """Writes a run's checkpoints, on the main process."""

    def __init__(self, run: Run, log: MetricsLog) -> None:
        self._run = run
        self._log = log
        self._last_save_time = time.monotonic()
        self._last_healthy: Saved | None = None
        self._on_trial: Saved | None = None
        self._has_warned = False

    @property
    def is_due(self) -> bool:
        """Whether --save-minutes have passed since the last save."""
        return 0 < 60 * self._run.config.output.save_minutes < time.monotonic() - self._last_save_time

    def open(self) -> None:
        """Take up the judgement where the resumed checkpoint left it. The folder must have been taken over."""
        resume = self._run.start.resume
        if resume and not resume.imported:
            self._last_healthy = last_healthy_before(resume, self._run.folder)
            self._put_on_trial(resume.path)

    def note_step(self) -> None:
        """Take a step with a usual loss as proof that the checkpoint before it is healthy."""
        if self._on_trial and not self._run.state.streaks.high:
            self._accept()

    def save(self, loader_states: list[Any], *, as_milestone: bool) -> Path:
        """Write the state, as the latest milestone or as the rolling save, and return the file."""
        state, folder = self._run.state, self._run.folder
        if not state.is_finite():
            self.end_as_diverged(f"The weights are not finite at step {state.step}, and were not saved.")
        path = folder.milestone(state.metadata.milestone) if as_milestone else folder.rolling_save
        self._log.sync()  # so that no checkpoint is ever ahead of the log
        self._protect_the_rolling_save()
        beside_the_state = {
            "settings": self._run.config.stored(),
            "loader": loader_states,
            "images": self._run.images,
            "last_healthy": asdict(self._last_healthy) if self._last_healthy else None,
        }
        write_checkpoint(path, state.state_dict() | beside_the_state)
        self._last_save_time = time.monotonic()

        self._put_on_trial(path)
        if as_milestone:
            remove(folder.rolling_save)
            self._prune()
        if self._ends_in_good_health():
            self._accept()
        self._warn_of_trouble(path)
        return path

    def end_as_diverged(self, cause: str) -> NoReturn:
        """Leave the note that sends the next launch back, and raise an error that says what that launch will do."""
        run, healthy = self._run, self._last_healthy
        write_divergence(run.folder.divergence, run.state.step, healthy.name if healthy else None, run.config)
        if healthy is None:
            outlook = "No healthy checkpoint had been saved, so the next launch starts anew."
        elif healthy.is_proven:
            outlook = f"The next launch goes back to the last healthy checkpoint, {self._describe(healthy)}."
        else:
            outlook = (
                f"The next launch goes back to {self._describe(healthy)}, from which no step has succeeded yet; "
                "if none does, choose another --out."
            )
        raise TrainerError(f"{cause} {outlook} Give it a lower --lr, or check the data.")

    def _put_on_trial(self, path: Path) -> None:
        state = self._run.state
        saved = Saved(path.name, state.step, state.metadata.milestone)
        self._on_trial = saved if state.streaks.high <= LONGEST_SPIKE else None
        if self._last_healthy is None and not state.streaks.high:
            self._last_healthy = saved  # with nothing better to go back to, it has the benefit of the doubt

    def _accept(self) -> None:
        """Make the checkpoint on trial the last healthy one, and remove what was kept only in case it was not."""
        assert self._on_trial
        self._last_healthy = replace(self._on_trial, is_proven=True)
        self._on_trial = None
        healthy_save = self._run.folder.healthy_save
        if self._last_healthy.name != healthy_save.name:
            remove(healthy_save)
        self._prune()

    def _ends_in_good_health(self) -> bool:
        """Return whether the run is over, so that its last loss must do as proof. One from before a change does not."""
        state = self._run.state
        is_over = state.step == self._run.config.schedule.total_steps
        return is_over and not state.streaks.high and not state.streaks.follow_a_change

    def _protect_the_rolling_save(self) -> None:
        """If the rolling save is the last healthy checkpoint, put it out of reach of the save that is to come."""
        folder, healthy = self._run.folder, self._last_healthy
        if healthy and healthy.name == folder.rolling_save.name:
            with explaining_write_errors(folder.healthy_save):
                give_second_name(folder.rolling_save, folder.healthy_save)
            self._last_healthy = replace(healthy, name=folder.healthy_save.name)

    def _prune(self) -> None:
        state, output = self._run.state, self._run.config.output
        if output.keep:
            prune(self._run.folder, state.metadata, output, self._last_healthy, in_trouble=state.streaks.high > 0)

    def _warn_of_trouble(self, path: Path) -> None:
        streak = self._run.state.streaks.high
        if streak > LONGEST_SPIKE and self._last_healthy and not self._has_warned:
            self._has_warned = True
            warn(
                f"The loss was unusually high or not finite in the {streak} steps before {path.name}. "
                f"In case the run is diverging, {self._describe(self._last_healthy)} is kept for --resume."
            )

    def _describe(self, saved: Saved) -> str:
        return f"{self._run.folder.path / saved.name} (step {saved.step})"
