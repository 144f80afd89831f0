"""The Newton-Schulz iteration, which brings a matrix's singular values to about 0.7..1.2 and keeps its vectors."""

from collections.abc import Sequence
from functools import cache, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ddpm_trainer.core.devices import has_native_bf16, is_gpu

_QUINTIC = (3.4445, -4.7750, 2.0315)  # a, b and c
_ITERATIONS = 5
_NORM_EPSILON = 1e-12

# One more batch is some 20 launches of 30 microseconds, in which a GPU of 50 TFLOP/s does this many operations.
_OPERATIONS_WORTH_A_BATCH = 3 * 10**10


def orthogonalise(matrices: Tensor) -> Tensor:
    """Return a stack of [rows, columns] matrices, orthogonalised in their own precision."""
    _, rows, columns = matrices.shape
    if rows > columns:
        return orthogonalise(matrices.mT).mT  # which keeps the Gram matrix small
    x = matrices / _norms(matrices)
    return _iterate_on_gram(x) if columns >= 2 * rows and x.dtype != torch.bfloat16 else _iterate(x)


def orthogonalise_together(stacks: Sequence[Tensor], scales: Sequence[float], precision: str = "no") -> None:
    """Orthogonalise stacks of any shapes in place, and scale each.

    A CPU is held up by the arithmetic, and a GPU by its launches. So there, different shapes share a batch. Rows and
    columns of zeros stay zero in the iteration, and change nothing else. Where bf16 is native, a GPU always works in
    it, and a CPU if that is the run's `precision`.
    """
    device = stacks[0].device
    in_bf16 = has_native_bf16(device) and (precision == "bf16" or device.type != "cpu")
    dtype = torch.bfloat16 if in_bf16 else stacks[0].dtype
    if not is_gpu(device):
        for stack, scale in zip(stacks, scales, strict=True):
            stack.copy_(orthogonalise(stack.to(dtype))).mul_(scale)
        return
    wide = [stack.mT if stack.shape[1] > stack.shape[2] else stack for stack in stacks]
    for members, shape in _plan_batches(tuple(_Shape(*stack.shape) for stack in wide)):
        own = [wide[index] for index in members]
        padded = own[0].new_zeros(shape)
        for place, stack in zip(_places(padded, own), own, strict=True):
            place.copy_(stack)
        result = _iterate(torch.div(padded, _norms(padded), out=torch.empty_like(padded, dtype=dtype)))
        for place, index in zip(_places(result, own), members, strict=True):
            torch.mul(place, scales[index], out=wide[index])


def _norms(matrices: Tensor) -> Tensor:
    """Return each matrix's Frobenius norm, which bounds its singular values."""
    return torch.linalg.matrix_norm(matrices, keepdim=True) + _NORM_EPSILON


def _iterate(x: Tensor) -> Tensor:
    """Run the iteration X <- (a + b G + c G^2) X, where G = X X'."""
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


class _Shape(NamedTuple):
    """The shape of a stack of wide matrices."""

    matrices: int
    rows: int
    columns: int

    @property
    def operations(self) -> int:
        return _ITERATIONS * self.matrices * 2 * self.rows**2 * (2 * self.columns + self.rows)

    def joined(self, other: "_Shape") -> "_Shape":
        return _Shape(self.matrices + other.matrices, max(self.rows, other.rows), max(self.columns, other.columns))


@cache
def _plan_batches(shapes: tuple[_Shape, ...]) -> list[tuple[list[int], _Shape]]:
    """Return the stacks in each batch, and its shape. A stack joins the batch that it adds the least padding to."""
    batches: list[tuple[list[int], _Shape]] = []
    for index in sorted(range(len(shapes)), key=lambda index: shapes[index][1:], reverse=True):
        shape = shapes[index]
        wasted = [batch.joined(shape).operations - batch.operations - shape.operations for _, batch in batches]
        if wasted and min(wasted) <= _OPERATIONS_WORTH_A_BATCH:
            members, batch = batches.pop(wasted.index(min(wasted)))
            batches.append(([*members, index], batch.joined(shape)))
        else:
            batches.append(([index], shape))
    return batches


def _places(padded: Tensor, stacks: Sequence[Tensor]) -> list[Tensor]:
    """Return the view of a batch that holds each of its stacks."""
    parts = padded.split([len(stack) for stack in stacks])
    return [part[:, : stack.shape[1], : stack.shape[2]] for part, stack in zip(parts, stacks, strict=True)]
