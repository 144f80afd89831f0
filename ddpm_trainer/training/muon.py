"""Muon (Jordan et al., 2024, kellerjordan.github.io/posts/muon) with AdamW for the rest, as one optimizer.

torch.optim.Muon takes no convolutions, needs a second optimizer beside it, and always works in bf16, which most
CPUs run some 50 times slower than fp32.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from ddpm_trainer.training.newton_schulz import orthogonalise_together

_ADAMW_EPSILON = 1e-8
_ADAMW_UPDATE_RMS = 0.2  # roughly (Liu et al., 2025, arXiv 2502.16982, equation 4)


def hidden_matrices(model: nn.Module, excluded: Set[Tensor] = frozenset()) -> set[Tensor]:
    """Return the weights of linear and convolutional layers, but for the two that touch the input and the output."""
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    weights = [module.weight for module in model.modules() if isinstance(module, kinds)]
    return set([weight for weight in weights if weight not in excluded][1:-1])


class Muon(torch.optim.Optimizer):
    """An optimizer that updates `matrices` by Muon, and every other parameter by AdamW.

    The two share the learning rate and the weight decay, and Muon's momentum is the first of `betas`.
    It follows torch's fused optimizers: the learning rate may be a tensor, and so may `found_inf`.
    """

    found_inf: Tensor | None = None
    """1.0 to have the step change nothing, or 0.0."""

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        matrices: set[Tensor],
        lr: float,
        betas: tuple[float, float],
        weight_decay: float,
        *,
        fused: bool = False,
        precision: str = "no",
    ) -> None:
        """`precision` is the run's mixed precision. It belongs to one launch, so it is in no group."""
        super().__init__(groups, {"lr": lr, "betas": betas, "weight_decay": weight_decay, "fused": fused})
        self._precision = precision
        for group in self.param_groups:
            group["orthogonal"] = [parameter in matrices for parameter in group["params"]]

    def __getstate__(self) -> dict[str, Any]:
        """Return what a copy keeps. torch's optimizers leave their own attributes out."""
        return super().__getstate__() | {"_precision": self._precision}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        for group in self.param_groups:
            matrices = []
            others = []
            for parameter, orthogonal in zip(group["params"], group["orthogonal"], strict=True):
                if parameter.grad is None:
                    continue
                if orthogonal:
                    matrices.append(parameter)
                else:
                    others.append(parameter)
            if matrices:
                self._step_muon(matrices, group)
            if others:
                self._step_adamw(others, group)

    def _states(self, parameters: list[Tensor], name: str, initial: Callable = torch.zeros_like) -> list[Tensor]:
        """Return each parameter's state called `name`, which begins as `initial(parameter)`."""
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = initial(parameter)
        return [self.state[parameter][name] for parameter in parameters]

    def _step_muon(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        """Move along the orthogonalised momentum, scaled to the root mean square of AdamW's updates.

        One buffer holds the gradients, then the directions, then the updates, which keeps the launches few.
        """
        beta = group["betas"][0]
        by_shape = _by_shape(parameters)
        parameters = [parameter for alike in by_shape.values() for parameter in alike]
        flat = torch.cat([gradient.flatten() for gradient in _gradients(parameters)]).float()
        parts = flat.split([len(alike) * shape.numel() for shape, alike in by_shape.items()])
        stacks = [part.view(-1, *shape) for part, shape in zip(parts, by_shape, strict=True)]
        pieces = [piece for stack in stacks for piece in stack.unbind()]
        applies: Any = 1.0
        if self.found_inf is not None:
            applies = 1 - self.found_inf
            flat.masked_fill_(self.found_inf.bool(), 0)  # 0 times NaN would still be NaN
        lr = applies * group["lr"]

        momenta = self._states(parameters, "momentum")
        moves = torch._foreach_sub(pieces, momenta)
        torch._foreach_mul_(moves, applies * (1 - beta))
        torch._foreach_add_(momenta, moves)
        del moves
        torch._foreach_lerp_(pieces, [momentum.float() for momentum in momenta], beta)  # Nesterov's look-ahead

        matrices = [stack.flatten(2) for stack in stacks]
        orthogonalise_together(matrices, [_scale(stack) for stack in matrices], self._precision)
        flat.mul_(lr)
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - lr * group["weight_decay"])
        torch._foreach_sub_(parameters, pieces)

    def _step_adamw(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        fused = group["fused"]

        def zero_steps(parameter: Tensor) -> Tensor:
            return torch.zeros((), device=parameter.device if fused else "cpu")

        adamw(
            parameters,
            _gradients(parameters),
            self._states(parameters, "exp_avg"),
            self._states(parameters, "exp_avg_sq"),
            [],  # AMSGrad's maxima
            self._states(parameters, "step", zero_steps),
            fused=fused or None,
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=_ADAMW_EPSILON,
            maximize=False,
        )


def _by_shape(parameters: list[Tensor]) -> dict[torch.Size, list[Tensor]]:
    by_shape = defaultdict(list)
    for parameter in parameters:
        by_shape[parameter.shape].append(parameter)
    return by_shape


def _scale(matrices: Tensor) -> float:
    """Return the factor that gives a stack of orthogonal matrices the root mean square of AdamW's updates."""
    return _ADAMW_UPDATE_RMS * math.sqrt(max(matrices.shape[1:]))


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
