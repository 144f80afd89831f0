"""Telling pixel art from other pictures, and finding the size at which none of its pixels is lost or blurred."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.data.entries import Container, Entry, Unusable, all_entries
from ddpm_trainer.data.images.resize import Cut, Target, measure_entry, resize_entry

_LOOKED_AT = 32
_FEWEST_COLOURS, _MOST_COLOURS = 3, 32  # two make a mask or a line drawing
_LEAST_PIXELS_PER_COLOUR = 8
_FEWEST_DIFFERENT_ROWS = 4  # fewer make a flag or a test card
_LARGEST_SIDE = 128  # in the artist's pixels
_LARGEST_FILE_SIDE = 1024
_AS_IT_IS = Target(1, 1, 4, cut=Cut(whole=True))


class Look(NamedTuple):
    """What a set of pictures shows of being pixel art."""

    is_pixel_art: bool
    size: tuple[int, int] = (0, 0)
    """Of the canvas that holds any of them, in the artist's pixels."""
    enlargement: int = 1
    """The side of one of the artist's pixels, in the files' pixels."""
    has_transparency: bool = False


def look_at(containers: Sequence[Container], *, is_known: bool) -> Look:
    """Judge a set by its first pictures, of which most must be small and have few colours, unless that `is_known`."""
    pictures = list(islice(_pixels_of(all_entries(containers)), _LOOKED_AT))
    small = [pixels for pixels in pictures if pixels is not None]
    enlargement = int(np.gcd.reduce([_enlargement_of(pixels) for pixels in small] or [1]))
    votes = sum(_has_few_colours(pixels[::enlargement, ::enlargement]) for pixels in small)
    if not small or not (is_known or 2 * votes > len(pictures)):
        return Look(is_known)
    sizes = []
    for entry in all_entries(containers):
        with suppress(Unusable):
            sizes.append(measure_entry(entry, _LARGEST_FILE_SIDE)[0])
    # A sheet or a poster among the sprites is to be shrunk, and not to decide their canvas.
    fitting = [size for size in sizes if max(size) <= enlargement * _LARGEST_SIDE] or [(_LARGEST_SIDE, _LARGEST_SIDE)]
    height, width = (-(-np.max(fitting, axis=0) // enlargement)).tolist()
    return Look(True, (height, width), enlargement, any(pixels[..., 3].min() == 0 for pixels in small))  # noqa: FBT003


def as_pixel_art(reading: ReadingOptions, look: Look) -> ReadingOptions:
    """Return how to read a set that looks like this. What has been said holds."""
    suited = {"resize_filter": "nearest", "fit": "centre" if look.enlargement == 1 else "pad"}
    found = suited | {"image_size": all(look.size) and tuple(look.size), "channels": look.has_transparency and 4}
    left_open = {key: value for key, value in found.items() if value and key not in reading.given_keys()}
    return reading.but(pixel_art=look.is_pixel_art, **(left_open if look.is_pixel_art else {}))


def _pixels_of(entries: Iterable[Entry]) -> Iterator[np.ndarray | None]:
    """Yield each usable picture as RGBA, or None for one that is too large to be worth decoding."""
    for entry in entries:
        with suppress(Unusable):
            is_small = max(measure_entry(entry, 0)[0]) <= _LARGEST_FILE_SIDE
            yield resize_entry(entry, _AS_IT_IS).whole if is_small else None


def _enlargement_of(pixels: np.ndarray) -> int:
    """Return the side of the squares of one colour that make up the picture."""
    rows = np.flatnonzero((pixels[1:] != pixels[:-1]).any(axis=(1, 2))) + 1
    columns = np.flatnonzero((pixels[:, 1:] != pixels[:, :-1]).any(axis=(0, 2))) + 1
    return int(np.gcd.reduce([*rows, *columns, *pixels.shape[:2]]))


def _has_few_colours(pixels: np.ndarray) -> bool:
    height, width, _ = pixels.shape
    if max(height, width) > _LARGEST_SIDE or len(np.unique(pixels, axis=0)) < _FEWEST_DIFFERENT_ROWS:
        return False
    colours = len(np.unique(pixels.reshape(-1, 4), axis=0))
    return _FEWEST_COLOURS <= colours <= min(_MOST_COLOURS, height * width // _LEAST_PIXELS_PER_COLOUR)
