"""What the data stream hands to the built-in models."""

from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor


class Batch(NamedTuple):
    """Some of one step's examples. Nothing in a row depends on how the step was split."""

    images: Tensor
    """[n, channels, height, width] in -1..1."""
    labels: Tensor
    """[n] class numbers, or -1 where there is none."""
    captions: list[str]
    """Empty strings where there are none."""
    keys: Tensor
    """[n] random keys, a function of (seed, step, position)."""
    positions: Tensor
    """[n] places in the step's global batch, from 0."""
    global_size: int
    step: int


@runtime_checkable
class Stream(Protocol):
    """Endless data that can produce any part of any step on demand, and so has no state."""

    def __len__(self) -> int:
        """The examples in one pass."""

    def batch_at(self, seed: int, step: int, positions: range, batch_size: int, device: torch.device) -> Batch: ...
