"""Muon (Jordan et al., 2024, kellerjordan.github.io/posts/muon) with AdamW for the rest, as one optimizer.

torch.optim.Muon takes no convolutions, needs a second optimizer beside it, and always works in bf16, which most
CPUs run some 50 times slower than fp32.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each [rows, columns] matrix in a stack to about 0.7..1.2, by Newton-Schulz."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT  # which keeps the Gram matrix small
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        return _iterate(x.bfloat16()).float()
    return _iterate_on_gram(x) if x.shape[2] >= 2 * x.shape[1] else _iterate(x)


def _iterate(x: Tensor) -> Tensor:
    """X <- (a + b G + c G^2) X, where G = X X'."""
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _iterate_on_gram(x: Tensor) -> Tensor:
    """The same, with only two products of the long side: each factor F takes G to F G F. It needs fp32.

    A flattened 3x3 convolution is 9 times as long as it is wide, and this takes under half of the work.
    """
    a, b, c = _QUINTIC
    gram, factors = x @ x.mT, []
    for left in reversed(range(_ITERATIONS)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        factors.append(factor)
        gram = factor @ gram @ factor if left else gram
    return reduce(torch.matmul, reversed(factors)) @ x


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """The weights of linear and convolutional layers, but for the two that touch the input and the output."""
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    weights = [module.weight for module in model.modules() if isinstance(module, kinds)]
    return set(weights[1:-1])


class Muon(torch.optim.Optimizer):
    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        matrices: set[Tensor],
        lr: float,
        betas: tuple[float, float],
        weight_decay: float,
        fused: bool = False,
    ) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "weight_decay": weight_decay, "fused": fused})
        for group in self.param_groups:
            group["orthogonal"] = [parameter in matrices for parameter in group["params"]]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_kind: dict[bool, list[Tensor]] = {True: [], False: []}
            for parameter, orthogonal in zip(group["params"], group["orthogonal"], strict=True):
                if parameter.grad is not None:
                    by_kind[orthogonal].append(parameter)
            if by_kind[True]:
                self._step_matrices(by_kind[True], group)
            if by_kind[False]:
                self._step_others(by_kind[False], group)

    def _moments(self, parameters: list[Tensor], name: str, first: Callable = torch.zeros_like) -> list[Tensor]:
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = first(parameter)
        return [self.state[parameter][name] for parameter in parameters]

    def _step_matrices(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        beta, lr = group["betas"][0], group["lr"]
        gradients, momenta = _gradients(parameters), self._moments(parameters, "momentum")
        torch._foreach_lerp_(momenta, gradients, 1 - beta)
        directions = torch._foreach_lerp(gradients, momenta, beta)  # Nesterov's look-ahead
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - lr * group["weight_decay"])
        by_shape = defaultdict(list)  # one batched product for each shape costs far less than one for each tensor
        for parameter, direction in zip(parameters, directions, strict=True):
            by_shape[parameter.shape].append((parameter, direction))
        for shape, pairs in by_shape.items():
            stack = torch.stack([direction for _, direction in pairs]).flatten(2).float()
            # The root mean square of AdamW's updates is about 0.2 (Liu et al., 2025, arXiv 2502.16982, equation 4).
            size = 0.2 * math.sqrt(max(stack.shape[1:]))
            updates = orthogonalise(stack).reshape(-1, *shape).unbind()
            torch._foreach_add_([parameter for parameter, _ in pairs], updates, alpha=-lr * size)

    def _step_others(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        fused = group["fused"]
        adamw(
            parameters,
            _gradients(parameters),
            self._moments(parameters, "exp_avg"),
            self._moments(parameters, "exp_avg_sq"),
            [],
            self._moments(parameters, "step", lambda each: torch.zeros((), device=each.device if fused else "cpu")),
            fused=fused or None,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
