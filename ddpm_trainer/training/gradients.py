"""Gradient clipping."""

from collections.abc import Sequence

from torch import Tensor, nn

from ddpm_trainer.core.devices import is_gpu

_TORCHS_EPSILON = 1e-6  # which it adds to the norm before it divides by that


def clip_grad_norm(parameters: Sequence[nn.Parameter], max_norm: float) -> Tensor:
    """Scale the gradients down to `max_norm`, or not at all if that is 0, and return their norm from before."""
    norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
    # A CPU can skip a multiplication by 1. On a GPU, asking whether it is one would be a wait.
    is_within = not is_gpu(norm.device) and norm + _TORCHS_EPSILON <= max_norm
    if max_norm and not is_within:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm
