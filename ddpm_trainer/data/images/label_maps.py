"""Telling a label map from a photograph, so that resizing it invents no colours."""

import numpy as np
from PIL import Image

_MOST_COLOURS = 128
_LEAST_FLAT_SHARE = 0.5


def resampling_for(image: Image.Image, resize_filter: str) -> Image.Resampling:
    """Return the filter of that name. "auto" is nearest for a label map, and bicubic for anything else."""
    if resize_filter == "auto":
        return Image.Resampling.NEAREST if is_label_map(image) else Image.Resampling.BICUBIC
    return Image.Resampling[resize_filter.upper()]


def is_label_map(image: Image.Image) -> bool:
    """Return whether the image has few colours, and most pixels have the very colour of their neighbour."""
    if image.getcolors(_MOST_COLOURS) is None:
        return False
    pixels = np.atleast_3d(np.asarray(image))
    is_flat = (pixels[:, 1:] == pixels[:, :-1]).all(axis=2)
    return bool(is_flat.sum() >= _LEAST_FLAT_SHARE * is_flat.size)
