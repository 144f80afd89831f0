"""How alike a set's images are in where things lie, as cropped faces are and snapshots are not."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from ddpm_trainer.data.stream import TrainingStream

_MOST_IMAGES = 256
_IMAGES_AT_ONCE = 16  # bounds the memory at any image size
_SIDE = 32
_MIDDLE = slice(_SIDE // 4, 3 * _SIDE // 4)  # which leaves out padding, frames and watermarks
_BLUR = 7


def alignment(stream: TrainingStream) -> float:
    """Return the alignment of a few hundred of a set's images."""
    count = min(_MOST_IMAGES, len(stream.examples.independent))
    blocks = [range(first, min(count, first + _IMAGES_AT_ONCE)) for first in range(0, count, _IMAGES_AT_ONCE)]
    return alignment_of(stream.read_unique(block).images for block in blocks)


def alignment_of(batches: Iterable[Tensor]) -> float:
    """Return the share of the detail in the middle of [n, channels, height, width] images that their mean has too.

    It is about 1 if all are the same, and about 0 if their detail is unrelated. The pixels' range does not matter.
    """
    details = torch.cat([_detail(images) for images in batches])
    energy = float(details.square().mean())
    by_chance = 1 / len(details)
    return float(details.mean(0).square().mean()) / energy - by_chance if energy else 0.0


def _detail(images: Tensor) -> Tensor:
    """Return the middle of small grey copies, less their blur."""
    grey = F.adaptive_avg_pool2d(images.mean(1, keepdim=True), _SIDE)
    return (grey - F.avg_pool2d(grey, _BLUR, stride=1, padding=_BLUR // 2))[..., _MIDDLE, _MIDDLE]
