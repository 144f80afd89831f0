"""Keeping report.html up to date."""

from contextlib import ExitStack

from ddpm_trainer.core.console import warn
from ddpm_trainer.report.page import write_report
from ddpm_trainer.training.callbacks.base import Callback, StepRecord, warning_of_failure
from ddpm_trainer.training.run import Run


class Report(Callback):
    """Writes the report at each milestone, and repeats its warning on the terminal, once in a launch."""

    def on_start(self, run: Run, closing: ExitStack) -> None:
        self._has_warned = False
        if run.state.metadata.milestone:  # the report may be missing, or show what has just been set aside
            self._write(run)

    def on_sample(self, run: Run, record: StepRecord) -> None:
        if record.milestone:
            self._write(run)

    def _write(self, run: Run) -> None:
        with warning_of_failure("Writing the report"):
            warning = write_report(run.folder, run.config.stored(), run.state.step, run.state.metadata.held_out_since)
            # While the training loss is up too, the cause is not overfitting.
            if warning and not self._has_warned and not run.state.streaks.high:
                self._has_warned = True
                warn(warning)
