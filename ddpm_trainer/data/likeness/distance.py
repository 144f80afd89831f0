"""How far one picture is from being a changed copy of another: 0 for a copy, and about 1 if they are unrelated.

The first is laid over the second by an affine map, and the distance is 1 minus the correlation of their edges. A map is
[2, 3], and takes (x, y, 1) in the second picture to (x, y) in the first, both in -1..1.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ddpm_trainer.data.likeness.edges import SIDE, blur, contrast_gain, edges, gradients

IDENTITY = torch.eye(2, 3)

# A shift or a turn fills the margins with anything, so the first picture's outer eighth is not looked at.
_MARGIN = SIDE // 8
_WINDOW_END, _WINDOW_FADE = 0.8, 0.15

_COARSE_SIDE, _COARSE_STEPS = 16, 4
_FINE_SIDE, _FINE_STEPS = 24, 3
_BAND = (0.6, 1.5)  # the sigmas between which detail is kept for the alignment
_DAMPING = 0.02
_LARGEST_CHANGE = 0.35  # in any entry of a map

_SHARP, _BLURRED = 0.6, 1.2  # sigmas. A sample is often softer than the picture that it copies.
_PAIRS_AT_ONCE = 256


def distances(first: Tensor, second: Tensor, maps: Tensor) -> Tensor:
    """Return [n] distances between two sets of thumbnails, pair by pair. The alignment starts from [n, 2, 3] `maps`."""
    parts = zip(first.split(_PAIRS_AT_ONCE), second.split(_PAIRS_AT_ONCE), maps.split(_PAIRS_AT_ONCE), strict=True)
    return torch.cat([_distances(one, other, _aligned(one, other, start)) for one, other, start in parts])


def _distances(first: Tensor, second: Tensor, maps: Tensor) -> Tensor:
    window = _window(maps, SIDE)
    laid_over = F.normalize(edges(warped(first, maps), _SHARP, window).flatten(1))
    versions = (edges(second, sigma, window).flatten(1) for sigma in (_SHARP, _BLURRED))
    correlations = [(laid_over * version).sum(1) / version.norm(dim=1).clamp(min=1e-6) for version in versions]
    return (1 - torch.maximum(*correlations)).clamp(min=0)


def _aligned(first: Tensor, second: Tensor, maps: Tensor) -> Tensor:
    """Return better maps. They are found in coarse detail, which reaches far, and are then made exact."""
    maps = _improved(
        _detail(without_margins(first, _MARGIN), _COARSE_SIDE), _detail(second, _COARSE_SIDE), maps, _COARSE_STEPS
    )
    return _improved(_detail(first, _FINE_SIDE), _detail(second, _FINE_SIDE), maps, _FINE_STEPS)


def _improved(moving: Tensor, fixed: Tensor, maps: Tensor, steps: int) -> Tensor:
    """Return the maps after Gauss-Newton steps on the squared difference (Lucas and Kanade, 1981).

    The maps stay near the identity, so the fixed picture's gradients can stand in for the other's at every step.
    """
    side = fixed.shape[1]
    slopes = gradients(fixed, sigma=0).flatten(2) * (side / 2)  # [n, 2, places]
    jacobian = (slopes[:, :, None] * _places(side).T).flatten(1, 2)  # [n, 6, places]
    weighted = jacobian * _window(maps, side).flatten(1)[:, None]
    hessian = weighted @ jacobian.mT
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    diagonal += _DAMPING * diagonal.mean(1, keepdim=True) + 1e-6
    to_step = hessian.inverse() @ weighted
    for _ in range(steps):
        step = ((warped(moving, maps) - fixed).flatten(1)[:, None] @ to_step.mT).view_as(maps)
        maps = (maps - step).clamp(IDENTITY - _LARGEST_CHANGE, IDENTITY + _LARGEST_CHANGE)
    return maps


def _detail(thumbnails: Tensor, side: int) -> Tensor:
    fine, coarse = (blur(thumbnails, sigma, side) for sigma in _BAND)
    band = fine - coarse
    return band * contrast_gain(band.square())


def without_margins(thumbnails: Tensor, margin: int) -> Tensor:
    """Return the thumbnails with their margins painted over from within, so that a frame leaves no edge."""
    return F.pad(thumbnails[:, margin:-margin, margin:-margin], (margin,) * 4, mode="replicate")


def warped(thumbnails: Tensor, maps: Tensor) -> Tensor:
    """Return each thumbnail as seen through its map."""
    grid = _sources(maps, thumbnails.shape[1]).permute(0, 2, 3, 1)
    return F.grid_sample(thumbnails[:, None], grid, padding_mode="border", align_corners=False)[:, 0]


def _window(maps: Tensor, side: int) -> Tensor:
    """Return [n, side, side]: 1 where a map looks at the first picture's middle, and 0 at its margins."""
    across, down = ((_WINDOW_END - _sources(maps, side).abs()) / _WINDOW_FADE).clamp_(0, 1).unbind(1)
    return across * down


def _sources(maps: Tensor, side: int) -> Tensor:
    """Return where each pixel comes from: [n, 2, side, side]."""
    return (maps.reshape(-1, 3) @ _places(side).T).view(-1, 2, side, side)


@cache
def _places(side: int) -> Tensor:
    """Return (x, y, 1) for the middle of each pixel: [side * side, 3]."""
    middles = (torch.arange(side) + 0.5) * 2 / side - 1
    down, across = torch.meshgrid(middles, middles, indexing="ij")
    return torch.stack([across, down, torch.ones_like(down)], dim=2).view(-1, 3)
