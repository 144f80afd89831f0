"""How far one picture is from being a changed copy of another: 0 for a copy, and about 1 if they are unrelated.

All functions here work on *thumbnails*: grey squares, [n, side, side] in 0..1. Their edges stay as they are when
brightness, contrast or colours change. The first picture is laid over the second by an affine map, and the distance is
1 minus the correlation of their edges. A map is [2, 3], and takes (x, y, 1) in the second picture to (x, y) in the
first, both in -1..1.
"""

import math
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ddpm_trainer.core.images import as_channels, from_pixels

SIDE = 32

_VALUES_AT_ONCE = 2**20
_CONTRAST_RADIUS = 1.5  # pixels, within which an edge is compared with its neighbours
_FAINT = 0.1  # of the picture's mean energy. Anything fainter is probably noise, and is not raised to full contrast.
_TINY = 1e-7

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


class Thumbnails:
    """Reads as a tensor of the thumbnails of some rows of uint8 [n, height, width, channels], and holds none of them.

    Transparency is laid on white.
    """

    def __init__(self, pixels: np.ndarray, rows: np.ndarray | None = None) -> None:
        self._pixels = pixels
        self._rows = np.arange(len(pixels)) if rows is None else rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, places: Tensor) -> Tensor:
        at_once = max(1, _VALUES_AT_ONCE // math.prod(self._pixels.shape[1:]))
        return torch.cat([_thumbnails(self._pixels[self._rows[part.numpy()]]) for part in places.split(at_once)])


def _thumbnails(pixels: np.ndarray) -> Tensor:
    images = from_pixels(pixels)
    grey = as_channels(images, 1)
    if images.shape[1] == 4:
        grey = 1 + (grey - 1) * images[:, 3:]
    return F.interpolate(grey, (SIDE, SIDE), mode="bilinear", antialias=True)[:, 0]


def blur(maps: Tensor, sigma: float, side: int | None = None) -> Tensor:
    """Return [..., side, side] under a Gaussian blur, resampled to any other `side`. `sigma` is in its pixels."""
    weights = _gaussian_weights(maps.shape[-1], side or maps.shape[-1], sigma)
    return weights @ (maps @ weights.T)


@cache
def _gaussian_weights(old_side: int, side: int, sigma: float) -> Tensor:
    old_centres = (torch.arange(old_side) + 0.5) * side / old_side
    offsets = old_centres - (torch.arange(side) + 0.5)[:, None]
    weights = (-offsets.square() / (2 * sigma**2 + _TINY)).softmax(1)
    return weights * (weights > _TINY)  # subnormal numbers are very slow


def gradients(thumbnails: Tensor, sigma: float) -> Tensor:
    """Return the slopes across and down after a blur: [n, 2, side, side], per pixel."""
    smooth, slope = _gaussian_weights(*thumbnails.shape[1:], sigma), _slope_weights(thumbnails.shape[1], sigma)
    return torch.stack([smooth @ (thumbnails @ slope.T), slope @ (thumbnails @ smooth.T)], dim=1)


@cache
def _slope_weights(side: int, sigma: float) -> Tensor:
    return torch.gradient(_gaussian_weights(side, side, sigma), dim=0)[0]


def contrast_gain(energy: Tensor) -> Tensor:
    """Return the factor that brings each place to the same contrast, from [n, side, side] squared strengths.

    Without it, one bold outline would count for more than all the detail by which two pictures are told apart.
    """
    return (blur(energy, _CONTRAST_RADIUS) + (_FAINT * energy.mean((1, 2), keepdim=True) + _TINY)).rsqrt_()


def edges(thumbnails: Tensor, sigma: float, window: Tensor | None = None) -> Tensor:
    """Return the gradients at even contrast, [n, 2, side, side], faded by any [n, side, side] `window`."""
    slopes = gradients(thumbnails, sigma)
    if window is not None:
        slopes *= window[:, None]
    across, down = slopes.unbind(1)
    return slopes * contrast_gain(torch.addcmul(across.square(), down, down))[:, None]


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
