"""Finishing a sample as pixel art: hard transparency, a palette of its own, and flat areas.

The palette and each pixel's colour in it are chosen to lower

    sum over pixels |pixel - its colour|^2  +  cost * (the number of neighbours whose colours differ)

by k-means, and then by iterated conditional modes (Besag, 1986). A dark outline is far from its surroundings and
stays, but a speck of a slightly other shade is not worth its four borders. Nothing here branches on a value, so it can
be traced.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_KMEANS_ITERATIONS = 5
_SMOOTHING_ITERATIONS = 4
_BORDER_COST = 0.03  # per channel, for values in -1..1
_SAME_COLOUR = 0.015  # likewise: 16 of 255


def with_palette(images: Tensor, colours: int) -> Tensor:
    """Return [n, channels, height, width] in -1..1 with at most so many colours each. Clear pixels are one more."""
    images = images.clamp(-1, 1)
    has_alpha, (height, width) = images.shape[1] == 4, images.shape[2:]
    visible = (images[:, 3:] > 0).to(images.dtype) if has_alpha else torch.ones_like(images[:, :1])
    points, weights = (images[:, :3] if has_alpha else images).flatten(2).mT, visible.flatten(2).mT  # [n, pixels, ...]
    is_black = (torch.arange(height)[:, None] + torch.arange(width)).flatten()[:, None].to(images.device) % 2 == 0

    palette = _spread_out(points, weights, colours)
    chosen = torch.zeros(())  # [n, pixels, colours], one-hot where the pixel is visible
    for turn in range(_KMEANS_ITERATIONS + _SMOOTHING_ITERATIONS):
        # Of two colours that are all but the same, the later is left without pixels.
        is_spare = (_distances(palette, palette) < _SAME_COLOUR).to(images.dtype).triu(1).amax(1, keepdim=True)
        costs = _distances(points, palette) + is_spare
        if is_smoothing := turn >= _KMEANS_ITERATIONS:
            costs = costs - _BORDER_COST * _neighbours(chosen, height, width)
        best = weights * (costs.argmin(2, keepdim=True) == torch.arange(colours, device=images.device))
        # The two colours of a chessboard take turns, or two neighbours could swap for ever.
        chosen = torch.where(is_black if turn % 2 else ~is_black, best, chosen) if is_smoothing else best
        sizes = chosen.sum(1)[..., None]
        palette = torch.where(sizes > 0, chosen.mT @ points / sizes.clamp(min=1), palette)

    flat = (chosen @ palette + 1 - weights).mT.unflatten(2, (height, width))  # white where it is clear, as in the store
    return torch.cat([flat, 2 * visible - 1], dim=1) if has_alpha else flat


def _distances(points: Tensor, palette: Tensor) -> Tensor:
    """Return the mean squared difference of each pixel from each colour: [n, pixels, colours]."""
    return (points[:, :, None] - palette[:, None]).square().mean(3)


def _spread_out(points: Tensor, weights: Tensor, colours: int) -> Tensor:
    """Return a first palette, [n, colours, channels]: the mean, and then always the pixel that is worst served."""
    palette = [(points * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp(min=1)]
    nearest = weights * _distances(points, palette[0])
    for _ in range(colours - 1):
        palette.append(points.gather(1, nearest.argmax(1, keepdim=True).expand(-1, -1, points.shape[2])))
        nearest = nearest.minimum(_distances(points, palette[-1]))
    return torch.cat(palette, dim=1)


def _neighbours(chosen: Tensor, height: int, width: int) -> Tensor:
    """Return how many of each pixel's four neighbours have each colour."""
    padded = F.pad(chosen.unflatten(1, (height, width)), (0, 0, 1, 1, 1, 1))
    return (padded[:, :-2, 1:-1] + padded[:, 2:, 1:-1] + padded[:, 1:-1, :-2] + padded[:, 1:-1, 2:]).flatten(1, 2)
