"""Numbers of any type and range, as the 256 levels of a byte."""

import numpy as np

from ddpm_trainer.data.entries import Unusable


def value_range(values: np.ndarray) -> tuple[float, float]:
    """Black and white: the narrowest of the customary ranges that holds the values."""
    if values.dtype == np.uint8:
        return 0, 255
    if values.dtype.kind not in "buif":
        raise Unusable(f"holds {values.dtype} values, which are not pixels")
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise Unusable("has pixels that are not finite")
    floats = values.dtype.kind == "f"
    customary = [(0, 1), (-1, 1)] if floats else [(0, 1)]
    if not floats or high > 8:  # floats that were standardised to a deviation of 1 have no black or white
        customary += [(0, 255), (0, 65535), (-32768, 32767)] + ([] if floats else [(0, 2**31 - 1), (0, 2**32 - 1)])
    for black, white in customary:
        overshoot = (0.2 if white == 1 else 0.02 * white) if floats else 0  # as resampling leaves
        if black - overshoot <= low and high <= white + overshoot:
            return black, white
    raise Unusable(f"has values from {low:g} to {high:g}; scale them to 0..1, -1..1 or 0..255")


def to_bytes(values: np.ndarray, black: float, white: float) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    scaled = (values.astype(np.float32) - black) * np.float32(255 / (white - black))
    return scaled.round().clip(0, 255).astype(np.uint8)
