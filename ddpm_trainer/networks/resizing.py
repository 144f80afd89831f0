"""Carrying a network's weights to another image size."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ddpm_trainer.networks.layers import SpatialGate, TokenStack

Grid = tuple[int, int]


@torch.no_grad()
def resize_like(network: nn.Module, other: nn.Module) -> None:
    """Stretch the weights that `network` has for each position over the tokens of `other`. The rest fit any size."""
    for stack, wanted in zip(_stacks(network), _stacks(other), strict=True):
        old, new = stack.grid, wanted.grid
        stack.positions = nn.Parameter(_stretch(stack.positions.T, old, new).T.contiguous())
        for gate in (module for module in stack.modules() if isinstance(module, SpatialGate)):
            # [groups, to, from]. A token then sums over more others, each of which counts for less.
            weights = _stretch(_stretch(gate.weights, old, new).mT, old, new).mT
            gate.weights = nn.Parameter(weights.contiguous() * math.prod(old) / math.prod(new))
        stack.grid = new


def _stacks(network: nn.Module) -> list[TokenStack]:
    return [module for module in network.modules() if isinstance(module, TokenStack)]


def _stretch(values: Tensor, old: Grid, new: Grid) -> Tensor:
    """Return [..., positions] values on another grid."""
    maps = F.interpolate(values.reshape(-1, 1, *old), new, mode="bilinear", antialias=True)
    return rearrange(maps, "n 1 h w -> n (h w)").unflatten(0, values.shape[:-1])
