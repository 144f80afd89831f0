"""A picture's edges, which stay as they are when its brightness, contrast or colours change.

All functions here work on *thumbnails*: grey squares, [n, side, side] in 0..1.
"""

import math
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ddpm_trainer.core.images import as_channels

SIDE = 32

_VALUES_AT_ONCE = 2**20
_CONTRAST_RADIUS = 1.5  # pixels, within which an edge is compared with its neighbours
_FAINT = 0.1  # of the picture's mean energy. Anything fainter is probably noise, and is not raised to full contrast.
_TINY = 1e-7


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
    images = rearrange(torch.from_numpy(pixels), "n h w c -> n c h w") / 255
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
