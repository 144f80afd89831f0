"""The training loop. It knows nothing of diffusion."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.metrics_log import Row
from ddpm_trainer.training.checkpointer import Checkpointer
from ddpm_trainer.training.feeds import MicroBatches, count_examples
from ddpm_trainer.training.optimizers import effective_rate
from ddpm_trainer.training.replica import Updater
from ddpm_trainer.training.setup import Setup
from ddpm_trainer.training.signals import StopSignals
from ddpm_trainer.training.state import State


class StopFlags(NamedTuple):
    """What a process would like to happen after this step. The greatest of each is done by all."""

    signal: int
    pause: bool
    save: bool


@dataclass
class Loop:
    setup: Setup
    state: State
    updater: Updater
    distributed: Distributed
    recorder: Checkpointer | None
    """On the main process only."""
    signals: StopSignals
    wants_pause: Callable[[], bool]
    call_hooks: Callable[..., None]

    def run(self) -> int:
        """Train until the end or a stop. Returns the number of the signal that stopped it, or 0."""
        state, plan = self.state, self.setup.plan
        last_step = min(plan.total, self.setup.launch.stop_at_step or plan.total)
        batches = self.setup.feed.steps_after(state.step)
        while state.step < last_step:
            began = time.perf_counter()
            micro_batches = next(batches)
            state.step += 1
            row, scalars, wishes = self._update(micro_batches)
            seconds = time.perf_counter() - began
            state.record.seconds += seconds

            examples = self.setup.feed.batch_size or self.distributed.size * sum(
                count_examples(b) for b, _ in micro_batches
            )
            stopping = bool(wishes.signal or wishes.pause or state.step == last_step)
            saved = self._record(row, scalars, examples / seconds, wishes, save=stopping or wishes.save)
            if not stopping and (saved or self.distributed.size == 1):  # then asking again costs nothing
                wishes = self._reduce_max(self.distributed.gather(self._wishes()))
                stopping = bool(wishes.signal or wishes.pause)
                if stopping and not saved:
                    self.save()
            if stopping:
                return wishes.signal
        return 0

    def _update(self, micro_batches: MicroBatches) -> tuple[Row, list[str], StopFlags]:
        state, settings = self.state, self.setup.update
        rates = self.setup.plan.rates(state.step)
        row = self._set_rates(rates)
        parts = self.updater.accumulate(state.settings["seed"], state.step, micro_batches, self.distributed)
        norm = self.updater.clip(rates.keys(), settings.clip_grad)

        # The step's one wait for the device, and its one message between processes besides the gradients.
        grad_norm, *values = torch.stack([norm.float(), *parts.values()]).tolist()
        reports = self.distributed.gather((dict(zip(parts, values, strict=True)), self._wishes()))
        scalars = {name: sum(part.get(name, 0.0) for part, _ in reports) for name in parts if name not in row}
        row = {"step": state.step, **scalars, **row, "grad_norm": grad_norm}

        if math.isfinite(row["loss"]) and math.isfinite(grad_norm):
            self.call_hooks("before_step")
            self.updater.apply()
            self.call_hooks("after_step")
            if state.ema is not None:
                state.ema.update()
                row["ema_decay"] = state.ema.get_current_decay()
            state.record.streak = 0
        else:
            finding_its_scale = math.isfinite(row["loss"]) and state.scaler.get_scale() > 1
            self.updater.discard()
            state.record.skipped += 1
            state.record.streak += not finding_its_scale
            row |= dict.fromkeys([*scalars, "grad_norm"]) | {"skipped": True}
        if state.scheduler:
            state.scheduler.step()
        return row, list(scalars), self._reduce_max([wishes for _, wishes in reports])

    def _set_rates(self, rates: dict[str, float]) -> Row:
        """Returns them for the log. A user's scheduler has set its own."""
        groups = dict(zip(self.setup.groups, self.state.optimizer.param_groups, strict=True))
        if self.state.scheduler is None:
            leading = next(iter(rates.values()))  # adaptive optimizers read the first group's, frozen or not
            for name, group in groups.items():
                group["lr"] = rates.get(name, leading)
        in_force = {name: float(group["lr"]) if name in rates else 0.0 for name, group in groups.items()}
        row: Row = {"step": self.state.step, "lr": in_force[next(iter(rates))]}
        row |= {f"lr/{name}": rate for name, rate in in_force.items()} if len(groups) > 1 else {}
        effective = effective_rate(self.state.optimizer.param_groups[0])
        return row if effective is None else row | {"lr_effective": effective}

    def _record(self, row: Row, scalars: list[str], speed: float, wishes: StopFlags, save: bool) -> bool:
        """Log, save and draw. Returns whether the step was saved; then all have waited for the main process."""
        step, every = self.state.step, self.setup.output.sample_every
        diverged = self.state.record.streak >= self.setup.update.max_skips
        milestone = self.setup.plan.is_milestone(step) and not diverged
        preview = every > 0 and step % every == 0
        save = (save or milestone or preview) and not diverged  # a signal cannot be answered while a grid is drawn
        loaders = self.distributed.gather(self.setup.feed.state_dict()) if save else []

        def on_main() -> None:
            recorder, record = self.recorder, self.state.record
            assert recorder is not None
            logged, grid = recorder.log(row, milestone), None
            if diverged:
                raise TrainerError(
                    f"The loss or its gradient was not finite for {record.streak} steps in a row, "
                    f"up to step {step}. {recorder.way_back()}"
                )
            path = recorder.save(loaders, milestone) if save else None
            # After a signal the launcher allows seconds. The next launch draws what is missing.
            if (milestone or preview) and (not wishes.signal or step == self.setup.plan.total):
                grid = recorder.present_milestone(logged) if milestone else recorder.draw_preview()
            recorder.show(logged, scalars, speed, grid)
            if milestone:
                self.call_hooks("on_milestone", record.milestone, path)
            self.call_hooks("on_log", logged)

        if save or diverged:
            self.distributed.on_main(on_main)
        elif self.distributed.is_main:
            on_main()
        return save

    def save(self, as_milestone: bool = False) -> None:
        loaders = self.distributed.gather(self.setup.feed.state_dict())
        self.distributed.on_main(lambda: self.recorder and self.recorder.save(loaders, as_milestone))

    def _wishes(self) -> StopFlags:
        return StopFlags(self.signals.received, self.wants_pause(), bool(self.recorder and self.recorder.save_is_due))

    @staticmethod
    def _reduce_max(everyones: list[StopFlags]) -> StopFlags:
        return StopFlags(*map(max, zip(*everyones, strict=True)))
