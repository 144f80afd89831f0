"""Clipping a step's gradient and applying it, unless the loss or the gradient is not finite on any process."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.training.metrics import StepMetrics
from ddpm_trainer.training.muon import Muon
from ddpm_trainer.training.state import TrainState


def clip_grad_norm(parameters: Sequence[nn.Parameter], max_norm: float) -> Tensor:
    """Scale the gradients down to `max_norm`, or not at all if that is 0, and return their norm from before."""
    norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
    if max_norm:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm


class StepHooks(Protocol):
    """What every process calls around the optimizer's step, unless the update is skipped."""

    @property
    def watch_the_update(self) -> bool:
        """Whether those calls do anything."""

    def before_step(self) -> None: ...

    def after_step(self) -> None: ...


class Updater:
    """Reads whether a step is finite, and lets the loop branch on that. On a GPU the reading is a wait."""

    def __init__(self, state: TrainState, distributed: Distributed, hooks: StepHooks | None = None) -> None:
        self.state = state
        self.distributed = distributed
        self.hooks = hooks if hooks and hooks.watch_the_update else None

    def begin_step(self, step: int, rates: Mapping[str, float]) -> None:
        """Enter a step with these learning rates."""
        self.state.begin_step(step)
        self.state.set_learning_rates(rates)

    def admits(self, loss: Tensor, grad_norm: Tensor) -> bool:
        """Return whether to go on to `step_optimizer` and `update_ema`. All processes get the same answer."""
        return not self._found_inf(loss, grad_norm)

    def step_optimizer(self) -> None:
        """Step the optimizer between the hooks, and clear the gradients."""
        if self.hooks:
            self.hooks.before_step()
        self._step()
        self.state.zero_grad()
        if self.hooks:
            self.hooks.after_step()

    def _step(self) -> None:
        self.state.optimizer.step()

    def update_ema(self) -> None:
        if self.state.ema is not None:  # only the main process keeps one
            self.state.ema.update()

    def end_step(self, metrics: StepMetrics) -> None:
        """Count the update or the skip, now that the step's numbers have been read."""
        if metrics.is_finite:
            self.state.scaler.update()
        else:
            self.state.skip_update(metrics)

    def _found_inf(self, loss: Tensor, grad_norm: Tensor) -> Tensor:
        """Return 1.0 if either number is not finite on any process, and otherwise 0.0."""
        return self.distributed.maximum((0 * loss * grad_norm).isnan().float())  # 0 times infinity is NaN too


class MaskedUpdater(Updater):
    """Launches every update without reading a value. In a step that is not finite, those launches change nothing.

    All that differs between steps is in tensors at fixed addresses, so the launches can be replayed from a CUDA graph.
    """

    def __init__(self, state: TrainState, distributed: Distributed, hooks: StepHooks | None = None) -> None:
        super().__init__(state, distributed, hooks)
        self._rates = [torch.zeros((), device=distributed.device) for _ in state.optimizer.param_groups]
        self._ema_weight = torch.zeros((), device=distributed.device)

    def begin_step(self, step: int, rates: Mapping[str, float]) -> None:
        super().begin_step(step, rates)
        self._fill_rates()
        if self.state.ema is not None:
            self._ema_weight.fill_(1 - self.state.ema.next_decay())

    def admits(self, loss: Tensor, grad_norm: Tensor) -> bool:
        self._is_skipped = self._found_inf(loss, grad_norm)
        return not (self.hooks and self._is_skipped)  # a hook must miss a skipped update, so then the value is read

    def _step(self) -> None:
        """Step with the rates as tensors. They are put in only for the call, so that a checkpoint holds numbers."""
        if self.hooks:
            self._fill_rates()  # which one may have changed
        optimizer = self.state.optimizer
        groups = optimizer.param_groups
        is_capturing = self.distributed.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        optimizer.param_groups = [
            group | {"lr": rate, "capturable": is_capturing} for group, rate in zip(groups, self._rates, strict=True)
        ]
        # This is how torch's GradScaler has a fused optimizer skip a step.
        vars(optimizer)["found_inf"] = self._is_skipped
        try:
            optimizer.step()
        finally:
            optimizer.param_groups = groups
            del vars(optimizer)["found_inf"]

    def _fill_rates(self) -> None:
        for rate, group in zip(self._rates, self.state.optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])

    def update_ema(self) -> None:
        if self.state.ema is not None:
            self.state.ema.move_by(self._ema_weight * (1 - self._is_skipped))

    def end_step(self, metrics: StepMetrics) -> None:
        super().end_step(metrics)
        if metrics.is_finite and self.state.ema is not None:
            self.state.ema.count_update()


def obstacle_to_masking(state: TrainState, distributed: Distributed) -> str | None:
    """Return why each step must be read before its update, or None if it need not be."""
    optimizer = state.optimizer
    if distributed.device.type == "mps":  # on which nobody has seen a fused optimizer skip a step
        return "the device is mps"
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    if type(optimizer) not in (Muon, torch.optim.AdamW) or not is_fused:
        return "the optimizer is neither muon nor a fused adamw"
    return None


def choose_updater(state: TrainState, distributed: Distributed, hooks: StepHooks | None = None) -> Updater:
    """Return the updater that never waits, wherever it can be used."""
    if obstacle_to_masking(state, distributed):
        return Updater(state, distributed, hooks)
    return MaskedUpdater(state, distributed, hooks)
