"""Numbers of any type and range, as the levels of one byte or of two, and back."""

from collections.abc import Iterator, Mapping

import numpy as np

from ddpm_trainer.data.entries import Extent, Unusable

Range = tuple[float, float]
"""The values of black and of white."""

ANY_KIND = "any"
"""The kind of values that --value-range is for."""

# The customary ranges, the narrowest first.
_UNIT_FLOAT_RANGES = ((0, 1), (-1, 1))
_WIDE_FLOAT_RANGES = ((0, 255), (0, 65535), (-32768, 32767))
_INTEGER_RANGES = ((0, 1), *_WIDE_FLOAT_RANGES, (0, 2**31 - 1), (0, 2**32 - 1))

# Floats that were standardised to a std of 1 stay below this. They have no black or white, and must not pass as 0..255.
_HIGHEST_STANDARDISED = 8
# Nor have an autoencoder's latents, which lie around zero with a std of up to about 10.
_HIGHEST_LATENT = 100
_LEAST_NEGATIVE_SHARE = 0.25  # of their highest value, which their lowest one reaches below zero

# Resampling leaves floats a little outside of their range, by these shares of white.
_UNIT_OVERSHOOT = 0.2
_WIDE_OVERSHOOT = 0.02

# A set is stretched if it uses less of its customary range than this, or if more of its own would be clipped.
_LEAST_SHARE_USED = 0.25
_MOST_SHARE_CLIPPED = 0.05


class OutOfRange(Unusable):
    """The reason for values that have no black and white. Its argument is their `Extent`."""

    def __str__(self) -> str:
        _, low, high, _ = self.args[0]
        return f"has values from {low:g} to {high:g}; scale them to 0..1, -1..1 or 0..255, or give --value-range"


def extent_of(values: np.ndarray, bits: int | None = None) -> Extent | None:
    """Return the lowest and the highest of some values, or None for bytes, which need no scaling."""
    if values.dtype == np.uint8:
        return None
    if values.dtype.kind not in "buif":  # booleans, unsigned and signed integers, and floats
        raise Unusable(f"holds {values.dtype} values, which are not pixels")
    low = float(values.min())
    high = float(values.max())
    if not np.isfinite([low, high]).all():
        raise Unusable("has pixels that are not finite")
    kind = "float" if values.dtype.kind == "f" else f"{bits}-bit" if bits else "integer"
    return Extent(kind, low, high, bits)


def customary_range(extent: Extent) -> Range:
    """Return the range of the declared depth, or else the narrowest of the customary ranges that holds the values."""
    if extent.bits:
        return 0, 2**extent.bits - 1
    if extent.kind != "float":
        candidates = [(black, white, 0.0) for black, white in _INTEGER_RANGES]
    else:
        candidates = [(black, white, _UNIT_OVERSHOOT) for black, white in _UNIT_FLOAT_RANGES]
        if extent.high > _HIGHEST_STANDARDISED:
            candidates += [(black, white, _WIDE_OVERSHOOT * white) for black, white in _WIDE_FLOAT_RANGES]
    for black, white, overshoot in candidates:
        if black - overshoot <= extent.low and extent.high <= white + overshoot:
            return black, white
    raise OutOfRange(extent)


def range_of_a_set(extent: Extent) -> Range:
    """Return the customary range if it shows a whole set well, and else the set's own lowest and highest value."""
    kind, low, high, _ = extent
    black, white = customary_range(extent)
    if kind == "float" and white > 1 and high < _HIGHEST_LATENT and low < -_LEAST_NEGATIVE_SHARE * high:
        raise OutOfRange(extent)
    if white <= np.iinfo(np.uint8).max:  # a pale or flat set of ordinary pictures stays so
        is_poor = max(-low, high) < _LEAST_SHARE_USED * white
    else:
        is_clipped = black - low > _MOST_SHARE_CLIPPED * (high - low)
        is_poor = is_clipped or high - low < _LEAST_SHARE_USED * (white - black)
    return (low, high) if is_poor and low < high else (black, white)


class ValueRanges:
    """The one range of a whole data set, for each kind of value in it: floats, integers, or files of some depth."""

    def __init__(self, given: Mapping[str, Range]) -> None:
        self.given = dict(given)
        """The ranges that are settled beforehand, by kind."""
        self._extents: dict[str, Extent] = {}

    def add(self, extent: Extent) -> None:
        """Count some values as part of the set."""
        known = self._extents.get(extent.kind, extent)
        self._extents[extent.kind] = extent._replace(low=min(known.low, extent.low), high=max(known.high, extent.high))

    def range_of(self, extent: Extent) -> Range:
        """Return the range for some values: the given one, else the set's, else their own. It may raise `Unusable`."""
        if given := self.given.get(ANY_KIND) or self.given.get(extent.kind):
            return given
        return range_of_a_set(self._extents[extent.kind]) if extent.kind in self._extents else customary_range(extent)

    def range_or_none(self, extent: Extent) -> Range | None:
        try:
            return self.range_of(extent)
        except OutOfRange:
            return None

    def settled(self) -> dict[str, Range | None]:
        """Return the range of each kind that the set has, or None for one that is refused."""
        return {kind: self.range_or_none(extent) for kind, extent in self._extents.items()}

    def notes(self) -> Iterator[str]:
        """Yield a sentence for each range that is neither the user's nor declared by the files."""
        for kind, found in self.settled().items():
            extent = self._extents[kind]
            if found and ANY_KIND not in self.given and not (extent.bits and found == customary_range(extent)):
                yield (
                    f"The {kind} values run from {extent.low:g} to {extent.high:g}, and {found[0]:g} is taken for "
                    f"black and {found[1]:g} for white. --value-range=BLACK,WHITE overrules."
                )


def to_bytes(values: np.ndarray, black: float, white: float, bits: int = 8) -> np.ndarray:
    """Scale black..white to all the levels of uint8 or uint16, clipping what lies outside."""
    top = 2**bits - 1
    scaled = (values.astype("float32" if bits == 8 else "float64") - black) * np.float32(top / (white - black))
    return scaled.round().clip(0, top).astype(f"uint{bits}")


def from_levels(levels: np.ndarray, black: float, white: float, dtype: np.dtype) -> np.ndarray:
    """Undo `to_bytes`."""
    values = black + levels * ((white - black) / np.iinfo(levels.dtype).max)
    if dtype.kind != "f":
        values = values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)
