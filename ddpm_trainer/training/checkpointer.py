"""Saving a run: milestones, the rolling save, and pruning after them."""

import time
from pathlib import Path
from typing import Any

from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.checkpoints import write_checkpoint
from ddpm_trainer.storage.metrics_log import MetricsLog
from ddpm_trainer.storage.retention import prune
from ddpm_trainer.training.run import Run


class Checkpointer:
    """Writes a run's checkpoints, on the main process."""

    def __init__(self, run: Run, log: MetricsLog) -> None:
        self._run = run
        self._log = log
        self._last_save_time = time.monotonic()
        self._last_good = run.start.resume.path if run.start.resume else None

    @property
    def is_due(self) -> bool:
        """Whether --save-minutes have passed since the last save."""
        return 0 < 60 * self._run.config.output.save_minutes < time.monotonic() - self._last_save_time

    def save(self, loader_states: list[Any], *, as_milestone: bool) -> Path:
        """Write the state, as the latest milestone or as the rolling save, and return the file."""
        state, folder, output = self._run.state, self._run.folder, self._run.config.output
        if not state.is_finite():
            raise TrainerError(
                f"The weights are not finite at step {state.step}, and were not saved. {self.divergence_advice()}"
            )
        path = folder.milestone(state.metadata.milestone) if as_milestone else folder.rolling_save
        self._log.sync()  # so that no checkpoint is ever ahead of the log
        write_checkpoint(path, state.state_dict() | {"settings": self._run.config.to_flat(), "loader": loader_states})
        if as_milestone:
            folder.rolling_save.unlink(missing_ok=True)
            if output.keep:
                prune(folder, state.metadata, output.keep, keep_best=output.keep_best)
        self._last_good = path
        self._last_save_time = time.monotonic()
        return path

    def divergence_advice(self) -> str:
        """Return the advice for a run that has diverged."""
        place = f"The last good checkpoint is {self._last_good}" if self._last_good else "Nothing had been saved"
        return f"{place}. Check the data, or try a lower --lr."
