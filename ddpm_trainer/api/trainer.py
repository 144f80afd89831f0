"""`Trainer` and `Hook`: the one door to the loop, for a user's program and the command line alike."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddpm_trainer.api.diffusion import Diffusion
from ddpm_trainer.api.images import Images
from ddpm_trainer.config.given import checked_keywords
from ddpm_trainer.core.process import set_up_for_training
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.jobs.library import Call, own_data_job, own_module_job, own_network_job
from ddpm_trainer.storage.resume import list_checkpoints
from ddpm_trainer.storage.takeover import lock
from ddpm_trainer.training.announcements import announce_end, announce_start
from ddpm_trainer.training.callbacks.base import Callback, StepRecord
from ddpm_trainer.training.callbacks.standard import with_standard_callbacks
from ddpm_trainer.training.decision import StopFlags
from ddpm_trainer.training.loop import train_loop
from ddpm_trainer.training.memory import explaining_memory_errors
from ddpm_trainer.training.optimizers import UserOptimizer
from ddpm_trainer.training.outputs import Outputs
from ddpm_trainer.training.preparation import Job, prepare_run
from ddpm_trainer.training.replica import Replica
from ddpm_trainer.training.run import Run
from ddpm_trainer.training.stops import Stops, StopSignals

_SIGNAL_EXIT_OFFSET = 128  # as a shell reports a process that a signal has ended


class Hook:
    """Your code at fixed points of a run. Subclass it, and override what you need.

    In every method, `trainer.step` is the step under way. A step's checkpoint is written before its `on_` methods are
    called. An exception in a hook ends the run.
    """

    def before_step(self, trainer: "Trainer") -> None:
        """Run on every process, with the gradients clipped and about to be applied. Not on a skipped update."""

    def after_step(self, trainer: "Trainer") -> None:
        """Run on every process, after the optimizer and before the EMA. Not on a skipped update."""

    def on_milestone(self, trainer: "Trainer", number: int, checkpoint: Path) -> None:
        """Run on the main process, after the checkpoint and any grid. A kill just before it skips the call."""

    def on_log(self, trainer: "Trainer", row: Mapping[str, Any]) -> None:
        """Run on the main process, with each step's row of metrics.jsonl."""


class Trainer:
    """Trains a `Diffusion`, or any module whose `forward(batch)` returns a loss or a mapping with "loss" in it.

    `data` is an `Images`, a tensor, a Dataset, a DataLoader or an endless iterator of batches, and `validation` a
    finite loader. `settings` are the loop's flags with underscores, such as `steps=1000` and `batch_size=64`. Making a
    Trainer checks everything and writes nothing.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        *,
        out: str | os.PathLike[str],
        optimizer: Optimizer | str | None = None,
        scheduler: LRScheduler | None = None,
        groups: Mapping[str, Iterable[nn.Parameter]] | None = None,
        validation: Iterable[Any] | None = None,
        hooks: Iterable[Hook] = (),
        accelerator: Accelerator | None = None,
        **settings: Any,
    ) -> None:
        hooks = list(hooks) if isinstance(hooks, Iterable) else [hooks]
        _check_arguments(model, optimizer, groups, validation, hooks)
        if scheduler and scheduler.optimizer is not optimizer:
            raise TrainerError("Pass the optimizer that the scheduler was made for, too.")
        of_user = UserOptimizer(optimizer, scheduler, model) if isinstance(optimizer, Optimizer) else None
        settings |= {"optimizer": optimizer} if isinstance(optimizer, str) else {}
        call = Call(Path(out).expanduser(), checked_keywords(settings, "Trainer"), accelerator)

        if isinstance(model, Diffusion):
            _refuse_what_would_be_ignored(model, data, validation, of_user)
            job = own_network_job(call, model, model._images._read)
        elif isinstance(data, Images):
            job = own_module_job(call, model, data._read)
        else:
            job = own_data_job(call, model, data)
        all_groups = {**job.groups, **{name: list(group) for name, group in (groups or {}).items()}}
        validation = job.validation if validation is None else validation
        self._take(replace(job, groups=all_groups, validation=validation, user_optimizer=of_user), hooks)

    @classmethod
    def _of_job(cls, job: Job, hooks: Sequence[Hook] = ()) -> Self:
        """Return the trainer of a job that the command line has built."""
        trainer = cls.__new__(cls)
        trainer._take(job, hooks)
        return trainer

    def _take(self, job: Job, hooks: Sequence[Hook]) -> None:
        self._job = job
        self._hooks = _HookCalls(self, hooks)
        self._callbacks = [*with_standard_callbacks(job.callbacks, job.model, job.validation), self._hooks]
        self._pause_requested = False
        self._has_trained = False
        self._run = prepare_run(job)

    @property
    def model(self) -> nn.Module:
        return self._run.state.model

    @property
    def optimizer(self) -> Optimizer:
        return self._run.state.optimizer

    @property
    def accelerator(self) -> Accelerator:
        return self._run.distributed.accelerator

    @property
    def out(self) -> Path:
        return self._run.folder.path

    @property
    def step(self) -> int:
        """The steps taken so far, or in a hook the step under way."""
        return self._run.state.step

    @property
    def total_steps(self) -> int:
        return self._run.config.schedule.total_steps

    def ema_weights(self) -> AbstractContextManager[None]:
        """Return a context in which the model has its EMA weights and is in evaluation mode. Main process only."""
        return self._run.state.ema_weights()

    def pause(self) -> None:
        """Have `train` save and return: after this step, or on several processes after the next at the latest."""
        self._pause_requested = True

    def train(self) -> None:
        """Go on to the end or to a pause. After a stop signal it saves, and raises SystemExit(128 + signal)."""
        with ExitStack() as closing:
            if self._run.config.launch.dry_run:
                self._begin_launch(closing)
                return
            signals = closing.enter_context(StopSignals())
            self._claim_folder(closing)
            self._begin_launch(closing)
            flags = self._run_loop(signals, closing)
        if self._run.distributed.is_main:
            announce_end(self._run, flags.signal)
        if flags.signal and self.step < self.total_steps:
            raise SystemExit(_SIGNAL_EXIT_OFFSET + flags.signal)

    def _claim_folder(self, closing: ExitStack) -> None:
        """Lock the run folder. If this trainer or another job has written to it since it was read, read it again."""

        def lock_and_see_if_changed() -> bool:
            closing.callback(lock(self._run.folder).release)
            return self._has_trained or list_checkpoints(self._run.folder) != self._run.start.listing

        if self._run.distributed.on_main(lock_and_see_if_changed):
            context = self._job.context.reopened()
            if self.step and context.start.resume is None:
                raise TrainerError(
                    f"The model has been trained to step {self.step}, and {self.out} has no checkpoint to go on from. "
                    "To start again, build a new model and a new Trainer."
                )
            self._run = prepare_run(replace(self._job, context=context))
        self._has_trained = True
        self._pause_requested = False

    def _begin_launch(self, closing: ExitStack) -> None:
        """Set the process's switches until `closing` ends, and say what is about to happen."""
        run, launch = self._run, self._run.config.launch
        switches = set_up_for_training(run.distributed.device, launch.threads, deterministic=launch.deterministic)
        closing.enter_context(switches)

        def announce() -> None:
            for callback in self._callbacks:
                callback.announce(run)
            announce_start(run)

        run.distributed.on_main(announce)

    def _run_loop(self, signals: StopSignals, closing: ExitStack) -> StopFlags:
        run, launch = self._run, self._run.config.launch
        with explaining_memory_errors(run.state, run.feed, run.distributed, launch):
            outputs = Outputs(run, self._callbacks)
            outputs.open(closing)
            if run.start.resume and (warning := run.feed.restore(run.start.resume.loader_states)):
                run.distributed.warn(warning)
            replica = Replica(
                self.model, run.distributed, run.config.seed, launch.mixed_precision, compiled=launch.compile
            )
            replica.connect()
            stops = Stops(run, signals, outputs.checkpointer, lambda: self._pause_requested)
            outputs.save_missing_checkpoint()
            return train_loop(run, replica, self._hooks, outputs, stops)


class _HookCalls(Callback):
    """Passes the loop's events on to a user's hooks."""

    def __init__(self, trainer: Trainer, hooks: Sequence[Hook]) -> None:
        self._trainer = trainer
        self._hooks = hooks

    @property
    def watch_the_update(self) -> bool:
        """Whether any hook has code before or after the optimizer's step."""
        methods = [(getattr(hook, name), name) for hook in self._hooks for name in ("before_step", "after_step")]
        return any(getattr(method, "__func__", None) is not getattr(Hook, name) for method, name in methods)

    def before_step(self) -> None:
        for hook in self._hooks:
            hook.before_step(self._trainer)

    def after_step(self) -> None:
        for hook in self._hooks:
            hook.after_step(self._trainer)

    def on_step(self, run: Run, record: StepRecord) -> None:
        if record.milestone:
            for hook in self._hooks:
                hook.on_milestone(self._trainer, run.state.metadata.milestone, record.milestone)
        for hook in self._hooks:
            hook.on_log(self._trainer, record.row)


def _refuse_what_would_be_ignored(
    model: Diffusion, data: Any, validation: object, of_user: UserOptimizer | None
) -> None:
    is_alike = isinstance(data, Images) and data._read.dataset.spec == model._images._read.dataset.spec
    if not is_alike and data is not model._images._source:
        raise TrainerError("A Diffusion trains on the data that it was made with. Give Trainer that very object.")
    if validation is not None:
        raise TrainerError("A Diffusion is validated on its data. Give held_out or val_data to Images.")
    if of_user and model.spec.perceptual and model.spec.perceptual.critic_loss:
        raise TrainerError("Your own optimizer cannot hold the critic. Name one, as in optimizer='adamw'.")


def _check_arguments(model: object, optimizer: object, groups: object, validation: object, hooks: list[Any]) -> None:
    if not isinstance(model, nn.Module):
        raise TrainerError(f"The model must be an nn.Module, not {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise TrainerError("The model has lazy layers that have no shape yet. Call it once on a batch first.")
    if isinstance(validation, Iterator | torch.Tensor) or not isinstance(validation, Iterable | None):
        raise TrainerError("validation is read at every milestone, so it must be a loader or a list of batches.")
    if not isinstance(optimizer, Optimizer | str | None):
        raise TrainerError(f"optimizer must be a name, or an optimizer that has been built, not {optimizer!r}.")
    if isinstance(optimizer, Optimizer) and groups:
        raise TrainerError("groups would be ignored: with your own optimizer or scheduler, set it there.")
    if strays := [hook for hook in hooks if not isinstance(hook, Hook)]:
        raise TrainerError(f"A hook must be an instance of a subclass of Hook, and {strays[0]!r} is not.")
