"""The public door to the loop, and the life of one launch around it."""

import os
import shlex
import shutil
import signal
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddpm_trainer.config.section import check
from ddpm_trainer.config.toml import write_config
from ddpm_trainer.config.training import SECTIONS, LaunchSettings
from ddpm_trainer.core.console import duration
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.files import atomic_write
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage import retention
from ddpm_trainer.storage.checkpoints import from_plain, to_plain
from ddpm_trainer.storage.lucidrains import drop_frozen, is_foreign
from ddpm_trainer.storage.resume import Start, find_start, list_checkpoints
from ddpm_trainer.storage.run_folder import RunFolder
from ddpm_trainer.training.checkpointer import Checkpointer
from ddpm_trainer.training.ema import PowerEma
from ddpm_trainer.training.hooks import Hook
from ddpm_trainer.training.loaders import shield_workers
from ddpm_trainer.training.loop import Loop
from ddpm_trainer.training.replica import Loss, Updater, explaining_memory_errors
from ddpm_trainer.training.setup import Parts, Request, Setup, own_settings
from ddpm_trainer.training.signals import StopSignals
from ddpm_trainer.training.state import RunMetadata, State
from ddpm_trainer.training.validator import Validator


class Trainer:
    """Trains a module whose `forward(batch)` returns a loss, or a mapping with "loss" and further scalars.

    `data` is a DataLoader or an endless iterator of batches, and `validation` a finite loader. `settings` are the
    loop's flags with underscores, such as `steps=1000`. Making a Trainer checks everything and writes nothing.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Iterable[Any],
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
        if not isinstance(model, nn.Module):
            raise TrainerError(f"The model must be an nn.Module, not {type(model).__name__}.")
        if isinstance(validation, Iterator | torch.Tensor) or not isinstance(validation, Iterable | None):
            raise TrainerError("validation is read at every milestone, so it must be a loader or a list of batches.")
        if not isinstance(optimizer, Optimizer | str | None):
            raise TrainerError(f"optimizer must be a name, or an optimizer that has been built, not {optimizer!r}.")
        if isinstance(optimizer, str):
            settings, optimizer = settings | {"optimizer": optimizer}, None
        listed = {name: list(group) for name, group in groups.items()} if groups else None
        parts = Parts(model, data, optimizer, scheduler, listed, validation)
        given = check(settings, SECTIONS, "Trainer()")
        request = Request([own_settings(parts, given) | given])
        distributed = Distributed(request.over({}).resolve(LaunchSettings).timeout, accelerator)
        folder = RunFolder(Path(out).expanduser())
        start = distributed.on_main(lambda: find_start(folder, given, SECTIONS))
        self._begin(parts, request, folder, start, distributed, hooks)

    @classmethod
    def _assembled(cls, *arguments: Any, **options: Any) -> "Trainer":
        """For the command line, which must read the stored run before it can build the model."""
        trainer = cls.__new__(cls)
        trainer._begin(*arguments, **options)
        return trainer

    def _begin(
        self,
        parts: Parts,
        request: Request,
        folder: RunFolder,
        start: Start,
        distributed: Distributed,
        hooks: Iterable[Hook] = (),
    ) -> None:
        self._parts, self._request, self._folder, self._distributed = parts, request, folder, distributed
        self._hooks = list(hooks) if isinstance(hooks, Iterable) else [hooks]
        for hook in self._hooks:
            if not isinstance(hook, Hook):
                raise TrainerError(f"A hook must be an instance of a subclass of Hook, and {hook!r} is not.")
        shield_workers(parts.validation)
        self._pause_requested = self._used = False
        self._set_up(start)

    def _set_up(self, start: Start) -> None:
        model, distributed = self._parts.model, self._distributed
        self._start, self._setup = start, Setup(self._parts, self._request, start, distributed)
        setup = self._setup
        scaler = torch.amp.GradScaler(distributed.device.type, enabled=setup.precision == "fp16")
        if setup.precision == "fp16" and distributed.accelerator.scaler is not None:
            scaler = distributed.accelerator.scaler
        ema = PowerEma(model, setup.update.ema_decay, setup.update.ema_power) if distributed.is_main else None
        self._state = State(model, setup.optimizer, self._parts.scheduler, scaler, ema, setup.settings)
        if start.checkpoint and start.path:
            if is_foreign(start.checkpoint):
                drop_frozen(start.checkpoint, model, sum(map(len, setup.groups.values())))
            self._state.load(start.checkpoint, start.path)
        elif distributed.is_main:
            to_plain(self._state.checkpoint())  # better to learn now that something cannot be saved

    @property
    def model(self) -> nn.Module:
        return self._parts.model

    @property
    def optimizer(self) -> Optimizer:
        return self._state.optimizer

    @property
    def accelerator(self) -> Accelerator:
        return self._distributed.accelerator

    @property
    def out(self) -> Path:
        return self._folder.path

    @property
    def step(self) -> int:
        """The steps taken so far, or in a hook the step under way."""
        return self._state.step

    @property
    def total_steps(self) -> int:
        return self._setup.plan.total

    def ema_weights(self) -> AbstractContextManager[None]:
        """Inside `with`, the model has its averaged weights and is in evaluation mode. On the main process only."""
        if self._state.ema is None:
            raise TrainerError("Only the main process keeps the moving average.")
        return self._state.ema.swapped_in(self.model)

    def pause(self) -> None:
        """Have `train` save and return: after this step, or on several processes after the next at the latest."""
        self._pause_requested = True

    def train(self) -> None:
        """Go on to the end or to a pause. After a stop signal it saves, and raises SystemExit(128 + signal)."""
        distributed = self._distributed
        if self._setup.launch.dry_run:
            self._announce()
            return
        with ExitStack() as closing:
            signals = closing.enter_context(StopSignals())
            if distributed.on_main(lambda: self._lock_and_look(closing)):
                given = self._request.over({}).given
                self._set_up(distributed.on_main(lambda: find_start(self._folder, given, self._request.sections)))
            self._used, self._pause_requested = True, False
            self._announce()
            if self.step == self.total_steps:
                distributed.say("The run has reached its length. To train further, give a longer one.")
            with explaining_memory_errors(self._setup.launch.accumulate):
                stopped_by = self._open_loop(signals, closing).run()
        self._sign_off(stopped_by)

    def _lock_and_look(self, closing: ExitStack) -> bool:
        """Returns whether the starting point must be found again."""
        closing.callback(retention.lock(self._folder).release)
        return self._used or list_checkpoints(self._folder) != self._start.listing

    def _open_loop(self, signals: StopSignals, closing: ExitStack) -> Loop:
        distributed, setup, state, start = self._distributed, self._setup, self._state, self._start
        observer, recorders = Validator(state, self._parts, distributed.device), []
        state.record.changes += setup.changes.values()
        state.record.origin = start.origin or state.record.origin
        if start.imported:
            state.record.id, state.record.first_own_milestone = RunMetadata().id, state.record.milestone + 1
            state.record.best, state.record.guide = {}, 0

        def take_over_the_folder() -> None:
            retention.set_aside_later_work(self._folder, start)
            if self._request.base_checkpoint:
                with self._request.base_checkpoint.open("rb") as source, atomic_write(self._folder.base) as copy:
                    shutil.copyfileobj(source, copy)
            write_config(self._folder.config, setup.settings, state.record.changes)
            if start.checkpoint and start.path and observer.redraw_missing(self._folder):
                state.load_weights(start.checkpoint, start.path)
            recorders.append(Checkpointer(state, self._folder, setup, observer, closing))
            recorders[0].last_good = start.path
            if state.record.milestone:  # it may be missing, or show what has just been set aside
                recorders[0].write_report()

        distributed.on_main(take_over_the_folder)
        if start.checkpoint and (note := setup.feed.restore(from_plain(start.checkpoint.get("loader")))):
            distributed.warn(note)
        start.checkpoint = None  # as large as the model, three times over

        loss = Loss(self.model.train(), distributed, setup.precision, setup.launch.compile)
        updater = Updater(loss, state.optimizer, setup.groups, state.scaler)
        updater.connect(distributed)
        deadline = time.monotonic() + 60 * (setup.launch.stop_after_minutes or float("inf"))

        def wants_pause() -> bool:
            return self._pause_requested or time.monotonic() > deadline

        def call_hooks(name: str, *arguments: Any) -> None:
            for hook in self._hooks:
                getattr(hook, name)(self, *arguments)

        recorder = recorders[0] if recorders else None
        loop = Loop(setup, state, updater, distributed, recorder, signals, wants_pause, call_hooks)
        if start.imported:  # from now on the folder stands by itself
            loop.save()
        elif start.path == self._folder.rolling_save and state.step == setup.plan.total:  # cut short at a pause
            loop.save(as_milestone=True)
            distributed.on_main(lambda: bool(recorders[0].present_milestone({})))
        return loop

    def _announce(self) -> None:
        distributed, setup, start = self._distributed, self._setup, self._start
        for line in setup.describe(distributed):
            distributed.say(line)
        for warning in filter(None, [*start.warnings, setup.warning]):
            distributed.warn(warning)
        distributed.say(f"Resuming from {start.path} at step {self.step}" if start.path else f"New run in {self.out}")
        for change in setup.changes.values():
            distributed.say(change[0].upper() + change[1:])

    def _sign_off(self, stopped_by: int) -> None:
        record, say = self._state.record, self._distributed.say
        skipped = f", {record.skipped} skipped as not finite" if record.skipped else ""
        if self.step >= self.total_steps:
            say(f"Finished: {self.step} steps in {duration(record.seconds)}{skipped}, in {shlex.quote(str(self.out))}")
            return
        cause = f"Stopped by {signal.Signals(stopped_by).name}" if stopped_by else "Paused"
        unless = " without --stop-at-step" if self.step >= (self._setup.launch.stop_at_step or self.total_steps) else ""
        say(
            f"{cause} and saved at step {self.step} of {self.total_steps}{skipped}. "
            f"To continue, run the same command{unless}."
        )
        if stopped_by:
            raise SystemExit(128 + stopped_by)
