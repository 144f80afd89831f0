"""Functions that leave values as they are, and change how a gradient flows back through them."""

from typing import Any

import torch
from torch import Tensor


def with_gradient_of(values: Tensor, surrogate: Tensor) -> Tensor:
    """Return exactly `values`, whose gradient then flows back through `surrogate`."""
    return values.detach() + (surrogate - surrogate.detach())


def fork_with_limit(images: Tensor, most_ratio: float) -> tuple[Tensor, Tensor]:
    """Return two aliases of the images, with a limit on the gradient that flows back through the second.

    For each example, its norm is clipped to `most_ratio` times the norm of the gradient through the first. A ratio of
    one example's own norms depends neither on a loss scale nor on how the batch is split.
    """
    return _LimitedFork.apply(images, most_ratio)


class _LimitedFork(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, most_ratio: float) -> tuple[Tensor, Tensor]:
        context.most_ratio = most_ratio
        return images.view_as(images), images.view_as(images)

    @staticmethod
    def backward(context: Any, first: Tensor, second: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        limit = context.most_ratio * _norms(first)
        size = _norms(second)
        factor = torch.where(size > limit, limit / size, 1.0)
        return torch.addcmul(first, factor, second), None


def _norms(images: Tensor) -> Tensor:
    return torch.linalg.vector_norm(images, dim=(1, 2, 3), keepdim=True)
