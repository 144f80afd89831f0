"""What the race asks of another trainer, and the clock that it trains by."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.race.sets import ImageSet, open_set

EVALUATIONS = 20


class Stopwatch:
    """A peer's clock. It runs from the end of the first step, so that a peer's start-up is free."""

    def __init__(self, moments: Sequence[float], folder: Path) -> None:
        self._waiting = sorted(moments)
        self._folder = folder
        self._length = 60 * max(moments)
        self._began = math.nan
        self.steps = 0

    @property
    def progress(self) -> float:
        return (time.perf_counter() - self._began) / self._length if self.steps else 0.0

    def after_step(self, weights: Callable[[], dict[str, Tensor]]) -> bool:
        """Count a step, save the weights if a moment has come, and return whether to go on."""
        self.steps += 1
        if self.steps == 1:
            self._began = time.perf_counter()
            return True
        seconds = time.perf_counter() - self._began
        if seconds >= 60 * self._waiting[0]:
            snapshot = {"weights": weights(), "steps": self.steps, "seconds": seconds}
            torch.save(snapshot, self._folder / f"{self._waiting.pop(0):g}.pt")
        return bool(self._waiting)


class Peer:
    """Another trainer, with its network for one of the sets."""

    defaults: dict[str, Any]

    def __init__(self, images: ImageSet, options: dict[str, Any], device: str) -> None:
        self.images = images
        self.options = self.defaults | options
        self.device = device
        self.side, self.channels = open_set(images)[0].pixels.shape[2:]
        self.model = self.build().to(device)

    def build(self) -> nn.Module:
        raise NotImplementedError

    def train(self, watch: Stopwatch, work: Path) -> None:
        raise NotImplementedError

    def draw(self, count: int, sampler: str) -> Tensor:
        """Return [count, channels, side, side] in 0..1."""
        raise NotImplementedError


class UNetPeer(Peer):
    """A peer whose U-Net halves the sides between its `widths` without rounding, and so may need larger images."""

    @property
    def padding(self) -> int:
        return -self.side % 2 ** (len(self.options["widths"]) - 1) // 2

    @property
    def size(self) -> int:
        return self.side + 2 * self.padding
