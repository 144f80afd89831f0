"""Carrying out what follows a step, in this order: validate, log, save, sample, and tell the callbacks."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from ddpm_trainer.storage.metrics_log import MetricsLog, Row, with_nulls
from ddpm_trainer.storage.retention import note_best
from ddpm_trainer.storage.takeover import take_over
from ddpm_trainer.training.callbacks.base import Callback, StepRecord
from ddpm_trainer.training.checkpointer import Checkpointer
from ddpm_trainer.training.decision import Action
from ddpm_trainer.training.feeds import MicroBatch
from ddpm_trainer.training.metrics import StepMetrics
from ddpm_trainer.training.run import Run


class Outputs:
    """All that a launch writes. Every process calls the public methods, and only the main one does their work."""

    def __init__(self, run: Run, callbacks: Sequence[Callback]) -> None:
        self._run = run
        self._callbacks = callbacks
        self._log = MetricsLog(run.folder.log)
        self.checkpointer = Checkpointer(run, self._log)
        self._step_is_saved = False

    def open(self, closing: ExitStack) -> None:
        """Take the run folder over, and start the callbacks. `closing` ends with the launch."""

        def on_main() -> None:
            run = self._run
            take_over(run.folder, run.start, run.config, run.state.metadata.changes, run.base_checkpoint)
            closing.enter_context(self._log)
            self.checkpointer.open()
            for callback in self._callbacks:
                callback.on_start(run, closing)

        self._run.distributed.on_main(on_main)

    def save_missing_checkpoint(self) -> None:
        """Write the checkpoint that a resumed run lacks before its first step, if there is one."""
        run, resume = self._run, self._run.start.resume
        if resume and resume.imported:  # from now on the folder stands by itself
            self.save_unless_saved()
        elif resume and resume.path == run.folder.rolling_save and resume.step == run.config.schedule.total_steps:
            # Its length has been cut to where it paused, and a run's last step is always a milestone.
            loader_states = self._gather_loader_states()
            run.distributed.on_main(lambda: self._sample(StepRecord(milestone=self._save_milestone(loader_states))))

    def after_step(self, metrics: StepMetrics, action: Action, micro_batches: list[MicroBatch], seconds: float) -> None:
        """Carry out the action. The other processes wait for a save or a failure, and for nothing else."""
        run = self._run
        run.state.metadata.seconds += seconds
        self._step_is_saved = action.save
        loader_states = self._gather_loader_states() if action.save else []
        images_per_second = run.feed.examples_in(micro_batches) / seconds
        carry_out = partial(self._carry_out, action, metrics, images_per_second, loader_states)
        if action.save or action.diverged:
            run.distributed.on_main(carry_out)
        elif run.distributed.is_main:
            carry_out()

    def save_unless_saved(self) -> None:
        """Write the rolling save, unless this launch has already saved the present step."""
        if not self._step_is_saved:
            loader_states = self._gather_loader_states()
            self._run.distributed.on_main(lambda: self.checkpointer.save(loader_states, as_milestone=False))

    def _log_step(self, metrics: StepMetrics, *, validate: bool) -> Row:
        state = self._run.state
        row = metrics.row(state.step)
        if metrics.is_finite and state.ema is not None:
            row["ema_decay"] = state.ema.get_current_decay()
        if validate:
            for callback in self._callbacks:
                row |= {f"val/{name}": value for name, value in callback.measure(self._run).items()}
        row = with_nulls(row)
        self._log.write(row)
        note_best(state.metadata, row, milestone=state.metadata.milestone + 1)
        return row

    def _carry_out(
        self, action: Action, metrics: StepMetrics, images_per_second: float, loader_states: list[Any]
    ) -> None:
        row = self._log_step(metrics, validate=action.milestone)
        record = StepRecord(row, scalar_names=list(metrics.scalars), images_per_second=images_per_second)
        if action.diverged:
            self.checkpointer.end_as_diverged(self._describe_divergence())
        self.checkpointer.note_step()
        if action.milestone:
            record.milestone = self._save_milestone(loader_states)
        elif action.save:
            self.checkpointer.save(loader_states, as_milestone=False)
        if action.sample:
            self._sample(record)
        for callback in self._callbacks:
            callback.on_step(self._run, record)

    def _describe_divergence(self) -> str:
        state, update = self._run.state, self._run.config.update
        skipped, exploded = state.streaks.skipped, state.streaks.exploded
        if skipped >= update.max_skips:
            return f"The loss or its gradient was not finite for {skipped} steps in a row, up to step {state.step}."
        limit = update.max_loss_rise * state.health.scale
        fault = "not finite" if skipped == exploded else f"above {limit:.3g} or not finite"
        return (
            f"The run has diverged: its loss was {fault} for {exploded} steps in a row, up to step {state.step} "
            "(if that is as it should be, give --max-loss-rise 0)."
        )

    def _save_milestone(self, loader_states: list[Any]) -> Path:
        self._run.state.metadata.milestone += 1
        for callback in self._callbacks:
            callback.before_milestone_save(self._run)
        return self.checkpointer.save(loader_states, as_milestone=True)

    def _sample(self, record: StepRecord) -> None:
        for callback in self._callbacks:
            callback.on_sample(self._run, record)

    def _gather_loader_states(self) -> list[Any]:
        return self._run.distributed.gather(self._run.feed.state_dict())
