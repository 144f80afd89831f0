"""Moving samples back over the training images that they may be shifted copies of."""

import math
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

# Thumbnails have this many cells to a side, and a shift of up to this many is looked for: an eighth of the side.
_CELLS = 16
_MARGIN = 2
_VALUES_AT_ONCE = 2**22


def moved_back(samples: np.ndarray, pixels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return each sample mirrored and moved to lie over the likest of `pixels[rows]`. All are uint8 [n, H, W, C]."""
    if min(samples.shape[1:3]) < _CELLS:
        return samples
    likest = _likest_under_shifts(samples, pixels, rows)
    return np.stack([_laid_over(sample, pixels[row]) for sample, row in zip(samples, likest, strict=True)])


def _likest_under_shifts(samples: np.ndarray, pixels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return for each sample the row whose thumbnail's middle is nearest to some window of the sample's thumbnail."""
    side = _CELLS - 2 * _MARGIN
    thumbnails = _thumbnails(samples)
    corners = list(product(range(2 * _MARGIN + 1), repeat=2))
    views = (thumbnails, thumbnails.flip(3))
    windows = [view[..., top : top + side, left : left + side].flatten(1) for view in views for top, left in corners]

    least = torch.full([len(samples)], torch.inf)
    likest = torch.zeros(len(samples), dtype=torch.long)
    blocks = min(len(rows), math.ceil(len(rows) * max(samples[0].size, len(samples)) / _VALUES_AT_ONCE))
    for block in np.array_split(rows, blocks):
        middles = _thumbnails(pixels[block])[..., _MARGIN:-_MARGIN, _MARGIN:-_MARGIN].flatten(1)
        for window in windows:
            distances, places = torch.cdist(window, middles).min(1)
            likest = torch.where(distances < least, torch.tensor(block)[places], likest)
            least = least.minimum(distances)
    return likest.numpy()


def _thumbnails(images: np.ndarray) -> Tensor:
    """Return [n, channels, cells, cells] in -1..1."""
    parts = (rearrange(torch.tensor(image), "h w c -> c h w").float() for image in images)
    return torch.stack([F.adaptive_avg_pool2d(part, _CELLS) for part in parts]) / 127.5 - 1


def _laid_over(sample: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Return the image with the sample on it, mirrored and moved as matches best. The uncovered strips stay."""
    height, width = image.shape[:2]
    most_down, most_across = height * _MARGIN // _CELLS, width * _MARGIN // _CELLS
    downs, acrosses = np.arange(-most_down, most_down + 1), np.arange(-most_across, most_across + 1)
    views = np.stack([sample, sample[:, ::-1]])

    # The squared error of every shift over the image's middle, less a constant: sum(view^2) - 2 sum(view * image).
    middle = np.zeros((height, width, 1))
    middle[most_down : height - most_down, most_across : width - most_across] = 1
    errors = _correlate(middle, np.square(views, dtype=float)) - 2 * _correlate(middle * image, views)
    errors = errors[:, downs][:, :, acrosses]
    view, row, column = np.unravel_index(errors.argmin(), errors.shape)

    new_rows, old_rows = _overlap(downs.item(row), height)
    new_columns, old_columns = _overlap(acrosses.item(column), width)
    result = image.copy()
    result[new_rows, new_columns] = views[view, old_rows, old_columns]
    return result


def _correlate(fixed: np.ndarray, views: np.ndarray) -> np.ndarray:
    """Return sum(fixed * view) with each view rolled down and across by every amount, as [views, height, width]."""
    spectra = np.fft.rfft2(fixed, axes=(0, 1)) * np.fft.rfft2(views, axes=(1, 2)).conj()
    return np.fft.irfft2(spectra.sum(3), fixed.shape[:2])


def _overlap(shift: int, side: int) -> tuple[slice, slice]:
    """Return where the pixels that stay in view are after a shift, and where they were."""
    return slice(max(0, shift), side + min(0, shift)), slice(max(0, -shift), side - max(0, shift))
