"""The training loop. It trains any module whose `forward(batch)` returns a loss."""

import time
from collections import defaultdict
from collections.abc import Collection
from typing import Any, Protocol

from torch import Tensor

from ddpm_trainer.training.decision import StopFlags, decide
from ddpm_trainer.training.feeds import MicroBatch
from ddpm_trainer.training.gradients import clip_grad_norm
from ddpm_trainer.training.metrics import reduce_step
from ddpm_trainer.training.outputs import Outputs
from ddpm_trainer.training.replica import Replica
from ddpm_trainer.training.run import Run
from ddpm_trainer.training.schedule import learning_rates
from ddpm_trainer.training.state import TrainState
from ddpm_trainer.training.stops import Stops


class StepHooks(Protocol):
    """What every process calls around the optimizer's step."""

    def before_step(self) -> None: ...

    def after_step(self) -> None: ...


def train_step(
    replica: Replica, state: TrainState, micro_batches: list[MicroBatch], groups: Collection[str], max_norm: float
) -> tuple[dict[str, Tensor], Tensor]:
    """Run forward, backward and clip, and return the model's scalars and the gradient norm. No value leaves a GPU."""
    totals: dict[str, Any] = defaultdict(float)
    for micro_batch in micro_batches:
        with replica.accumulating(micro_batch, is_last=micro_batch is micro_batches[-1]):
            scalars = replica.forward(micro_batch.batch)
            state.scaler.scale(scalars["loss"] * replica.loss_weight(micro_batch)).backward()
        for name, value in scalars.items():
            totals[name] += micro_batch.share * value.detach()
    parameters = state.keep_gradients_of(groups)
    state.scaler.unscale_(state.optimizer)
    return totals, clip_grad_norm(parameters, max_norm)


def train_loop(run: Run, replica: Replica, hooks: StepHooks, outputs: Outputs, stops: Stops) -> StopFlags:
    """Train to the launch's last step or to a stop, and return what asked for that stop."""
    state, config = run.state, run.config
    batches = run.feed.steps_after(state.step)
    for step in range(state.step + 1, config.last_step + 1):
        began = time.perf_counter()
        state.begin_step(step)
        micro_batches = next(batches)
        rates = learning_rates(config.schedule, step)
        state.set_learning_rates(rates)
        logged_rates = state.learning_rates_for_log(rates.keys())

        scalars, grad_norm = train_step(replica, state, micro_batches, rates.keys(), config.update.max_grad_norm)
        metrics, flags = reduce_step(run.distributed, scalars, grad_norm, logged_rates, stops.local_flags())
        if metrics.is_finite:
            hooks.before_step()
            state.optimizer.step()
            state.scaler.update()
            state.model.zero_grad()
            hooks.after_step()
            if state.ema is not None:  # only the main process keeps one
                state.ema.update()
        else:
            state.skip_update(metrics)
        state.end_step(metrics, config)

        action = decide(step, state.streaks, flags, config)
        outputs.after_step(metrics, action, micro_batches, seconds=time.perf_counter() - began)
        if action.stop:
            return flags
        flags = stops.poll_after_outputs(after_save=action.save)  # a signal may have come while they were written
        if flags.stop:
            outputs.save_unless_saved()
            return flags
    return StopFlags()
