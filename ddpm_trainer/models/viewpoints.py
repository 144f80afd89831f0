"""How the frozen network is shown an image: enlarged to the scale that it knows, and from a random viewpoint.

A network that is always judged on one grid of pixels learns the patterns that please the judge on that grid alone:
hatching, and dots at its strides. Under a random zoom and move they stop working, and true edges are what is left. The
same remedy makes feature visualisations legible (Olah et al., 2017, distill.pub/2017/feature-visualization).
"""

import torch
from torch import Tensor

from ddpm_trainer.core.devices import in_full_precision
from ddpm_trainer.core.randomness import Purpose, uniform

_MOVE_PER_OCTAVE = 1 / 4  # in sides


def seen_from_viewpoints(images: Tensor, keys: Tensor, scale: float, octaves: float) -> Tensor:
    """Return images at `scale` times their size, each zoomed by up to `octaves` and moved as its key decides.

    The resampling is two matrix products, whose gradient is deterministic on a GPU, as grid_sample's is not.
    """
    draws = 2 * uniform(keys, Purpose.JITTER, [5]) - 1
    jitter, move, zoom = (1.5 * draws[:, :2]).round(), octaves * _MOVE_PER_OCTAVE * draws[:, 2:4], draws[:, 4]
    down, across = (
        _resampling(side, round(scale * side), 2 ** (octaves * zoom), jitter[:, axis] + side * move[:, axis])
        for axis, side in enumerate(images.shape[2:])
    )
    with in_full_precision(images.device):
        return down[:, None] @ images @ across[:, None].mT


def _resampling(old: int, new: int, zoom: Tensor, move: Tensor) -> Tensor:
    """Return [n, new, old] weights that interpolate linearly. `move` is in old pixels, and edges are repeated."""
    spacing = old / new
    from_the_middle = spacing * (torch.arange(new, device=zoom.device) - (new - 1) / 2)
    places = ((old - 1) / 2 + from_the_middle / zoom[:, None] - move[:, None]).clamp(0, old - 1)
    distances = (places[..., None] - torch.arange(old, device=zoom.device)).abs()
    weights = (1 - distances / max(1.0, spacing)).clamp(min=0)  # wider when shrinking, against aliasing
    return weights / weights.sum(2, keepdim=True)
