"""The training loop. It trains any module whose `forward(batch)` returns a loss."""

import time
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import Any

from ddpm_trainer.training.capture import captured_if_asked
from ddpm_trainer.training.decision import StopFlags, decide
from ddpm_trainer.training.feeds import MicroBatch
from ddpm_trainer.training.metrics import StepTensors, reduce_step
from ddpm_trainer.training.outputs import Outputs
from ddpm_trainer.training.replica import Replica
from ddpm_trainer.training.run import Run
from ddpm_trainer.training.schedule import learning_rates
from ddpm_trainer.training.stops import Stops
from ddpm_trainer.training.updaters import StepHooks, Updater, choose_updater, clip_grad_norm


def train_step(
    replica: Replica, updater: Updater, max_norm: float, micro_batches: list[MicroBatch], groups: Collection[str]
) -> StepTensors:
    """Take one step on these parameter groups. With a `MaskedUpdater`, no value leaves the GPU."""
    state = updater.state
    totals: dict[str, Any] = defaultdict(float)
    for micro_batch in micro_batches:
        with replica.accumulating(micro_batch, is_last=micro_batch is micro_batches[-1]):
            scalars = replica.forward(micro_batch.batch)
            state.scaler.scale(scalars["loss"] * replica.loss_weight(micro_batch)).backward()
        for name, value in scalars.items():
            totals[name] += micro_batch.share * value.detach()
    parameters = state.keep_gradients_of(groups)
    state.scaler.unscale_(state.optimizer)
    grad_norm = clip_grad_norm(parameters, max_norm)
    if updater.admits(totals["loss"], grad_norm):
        updater.step_optimizer()
        updater.update_ema()
    return StepTensors(totals, grad_norm)


def train_loop(run: Run, replica: Replica, hooks: StepHooks, outputs: Outputs, stops: Stops) -> StopFlags:
    """Train to the launch's last step or to a stop, and return what asked for that stop."""
    state, config = run.state, run.config
    updater = choose_updater(state, run.distributed, hooks)
    eager_step = partial(train_step, replica, updater, config.update.clip_grad)
    take_step = captured_if_asked(eager_step, config.launch, replica, updater)
    batches = run.feed.steps_after(state.step)
    for step in range(state.step + 1, config.last_step + 1):
        began = time.perf_counter()
        run.adapt(step)
        rates = learning_rates(config.schedule, step)
        updater.begin_step(step, rates)
        logged_rates = state.learning_rates_for_log(rates.keys())
        micro_batches = next(batches)
        tensors = take_step(micro_batches, rates.keys())
        run.feed.prefetch(step + 1)  # while a GPU is still busy
        metrics, flags = reduce_step(run.distributed, tensors, logged_rates, stops.local_flags())
        updater.end_step(metrics)
        state.judge_step(metrics, config)

        action = decide(step, state.streaks, flags, config)
        outputs.after_step(metrics, action, micro_batches, seconds=time.perf_counter() - began)
        if action.stop:
            return flags
        flags = stops.poll_after_outputs(after_save=action.save)  # a signal may have come while they were written
        if flags.stop:
            outputs.save_unless_saved()
            return flags
    return StopFlags()
