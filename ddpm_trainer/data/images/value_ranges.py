"""Numbers of any type and range, as the 256 levels of a byte."""

import numpy as np

from ddpm_trainer.data.entries import Unusable

# The customary (black, white), the narrowest first.
_UNIT_FLOAT_RANGES = ((0, 1), (-1, 1))
_WIDE_FLOAT_RANGES = ((0, 255), (0, 65535), (-32768, 32767))
_INTEGER_RANGES = ((0, 1), *_WIDE_FLOAT_RANGES, (0, 2**31 - 1), (0, 2**32 - 1))

# Floats that were standardised to a std of 1 stay below this. They have no black or white, and must not pass as 0..255.
_HIGHEST_STANDARDISED = 8

# Resampling leaves floats a little outside of their range, by these shares of white.
_UNIT_OVERSHOOT = 0.2
_WIDE_OVERSHOOT = 0.02


def value_range(values: np.ndarray) -> tuple[float, float]:
    """Return black and white: the narrowest of the customary ranges that holds the values."""
    if values.dtype == np.uint8:
        return 0, 255
    if values.dtype.kind not in "buif":  # booleans, unsigned and signed integers, and floats
        raise Unusable(f"holds {values.dtype} values, which are not pixels")
    low = float(values.min())
    high = float(values.max())
    if not np.isfinite([low, high]).all():
        raise Unusable("has pixels that are not finite")

    if values.dtype.kind != "f":
        candidates = [(black, white, 0.0) for black, white in _INTEGER_RANGES]
    else:
        candidates = [(black, white, _UNIT_OVERSHOOT) for black, white in _UNIT_FLOAT_RANGES]
        if high > _HIGHEST_STANDARDISED:
            candidates += [(black, white, _WIDE_OVERSHOOT * white) for black, white in _WIDE_FLOAT_RANGES]
    for black, white, overshoot in candidates:
        if black - overshoot <= low and high <= white + overshoot:
            return black, white
    raise Unusable(f"has values from {low:g} to {high:g}; scale them to 0..1, -1..1 or 0..255")


def to_bytes(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Scale black..white to uint8 0..255, clipping what lies outside. Bytes stay as they are."""
    if values.dtype == np.uint8:
        return values
    scaled = (values.astype(np.float32) - black) * np.float32(255 / (white - black))
    return scaled.round().clip(0, 255).astype(np.uint8)
