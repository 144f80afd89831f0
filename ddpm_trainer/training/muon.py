"""Muon (Jordan et al., 2024, kellerjordan.github.io/posts/muon) with AdamW for the rest, as one optimizer.

torch.optim.Muon takes no convolutions, needs a second optimizer beside it, and always works in bf16, which most
CPUs run some 50 times slower than fp32.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

_QUINTIC = (3.4445, -4.7750, 2.0315)  # a, b and c of the Newton-Schulz iteration
_ITERATIONS = 5
_NORM_EPSILON = 1e-12
_ADAMW_EPSILON = 1e-8
_ADAMW_UPDATE_RMS = 0.2  # roughly (Liu et al., 2025, arXiv 2502.16982, equation 4)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each [rows, columns] matrix in a stack to about 0.7..1.2, by Newton-Schulz."""
    _, rows, columns = matrices.shape
    if rows > columns:
        return orthogonalise(matrices.mT).mT  # which keeps the Gram matrix small
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + _NORM_EPSILON)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        return _iterate(x.bfloat16()).float()
    return _iterate_on_gram(x) if columns >= 2 * rows else _iterate(x)


def _iterate(x: Tensor) -> Tensor:
    """Run the Newton-Schulz iteration X <- (a + b G + c G^2) X, where G = X X'."""
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b G + c G^2
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x


def _iterate_on_gram(x: Tensor) -> Tensor:
    """Compute what `_iterate` does, with only two products of the long side. It needs fp32.

    Each factor F = a + b G + c G^2 takes G to F G F, so X is needed only at the start and the end. A flattened 3x3
    convolution is 9 times as long as it is wide, and this takes under half of the work.
    """
    a, b, c = _QUINTIC
    gram = x @ x.mT
    factors = []
    for iteration in range(_ITERATIONS):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        factors.append(factor)
        if iteration < _ITERATIONS - 1:
            gram = factor @ gram @ factor
    return reduce(torch.matmul, reversed(factors)) @ x


def hidden_matrices(model: nn.Module, excluded: Set[Tensor] = frozenset()) -> set[Tensor]:
    """Return the weights of linear and convolutional layers, but for the two that touch the input and the output."""
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    weights = [module.weight for module in model.modules() if isinstance(module, kinds)]
    return set([weight for weight in weights if weight not in excluded][1:-1])


class Muon(torch.optim.Optimizer):
    """An optimizer that updates `matrices` by Muon, and every other parameter by AdamW.

    The two share the learning rate and the weight decay, and Muon's momentum is the first of `betas`.
    """

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        matrices: set[Tensor],
        lr: float,
        betas: tuple[float, float],
        weight_decay: float,
        *,
        fused: bool = False,
    ) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "weight_decay": weight_decay, "fused": fused})
        for group in self.param_groups:
            group["orthogonal"] = [parameter in matrices for parameter in group["params"]]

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
        """Move along the orthogonalised momentum, scaled to the root mean square of AdamW's updates."""
        beta = group["betas"][0]
        lr = group["lr"]
        gradients = _gradients(parameters)
        momenta = self._states(parameters, "momentum")
        torch._foreach_lerp_(momenta, gradients, 1 - beta)
        directions = torch._foreach_lerp(gradients, momenta, beta)  # Nesterov's look-ahead
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - lr * group["weight_decay"])

        by_shape = defaultdict(list)  # one batched product for each shape costs far less than one for each tensor
        for parameter, direction in zip(parameters, directions, strict=True):
            by_shape[parameter.shape].append((parameter, direction))
        for shape, pairs in by_shape.items():
            stack = torch.stack([direction for _, direction in pairs]).flatten(2).float()
            scale = _ADAMW_UPDATE_RMS * math.sqrt(max(stack.shape[1:]))
            updates = orthogonalise(stack).reshape(-1, *shape).unbind()
            torch._foreach_add_([parameter for parameter, _ in pairs], updates, alpha=-lr * scale)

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
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=_ADAMW_EPSILON,
            maximize=False,
        )


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
