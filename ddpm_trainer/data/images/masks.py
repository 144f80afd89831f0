"""What a mask marks, in whichever way it was saved. Every command that takes a mask reads it through `marked_in`."""

import numpy as np

from ddpm_trainer.config.inputs import WHITE
from ddpm_trainer.data.entries import Unusable

_FEW_LEVELS = 4  # are objects even if they are thin
_NOISE = 0.1  # of full strength; JPEG leaves less than this around an edge
_FAINTEST_OBJECT = 0.25  # of the strongest, in a mask that has shades too
_MOST_SHADED = 0.5  # of the pixels; a picture with more is a photograph
_MOST_SHADED_WITHOUT_DOUBT = 0.25
_LEAST_COVERED, _MOST_COVERED = 0.0005, 0.95


def marked_in(colours: np.ndarray, opacity: np.ndarray | None = None) -> np.ndarray:
    """Return uint8 [height, width]: 255 in what is marked, 0 elsewhere, and between those along a soft edge.

    `colours` are [height, width, channels] in any range, and `opacity` is uint8 [height, width]. The darkest colour is
    the background, and every object is marked alike. It raises `Unusable` for a photograph.
    """
    if opacity is not None and opacity.min() < WHITE // 2:
        return _marked_by_transparency(colours, opacity)
    marked = _marked_by_colour(colours)
    if _shaded_share(marked) > _MOST_SHADED:
        raise Unusable("looks like a photograph, and not like a mask, which is white on black")
    return marked


def doubt_about(marked: np.ndarray) -> str | None:
    """Return what to say after the name of a mask that is probably not what its user means."""
    covered = marked.mean() / WHITE
    if covered < _LEAST_COVERED:
        return f"marks only {np.count_nonzero(marked):,} pixel(s)"
    if covered > _MOST_COVERED:
        return f"marks {covered:.0%} of the picture. If that is the part to keep, invert it"
    if _shaded_share(marked) > _MOST_SHADED_WITHOUT_DOUBT:
        return "has many shades. Check that it is a mask, which is white on black"
    return None


def _marked_by_transparency(colours: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    """Return the hole of an erased copy, or the strokes on a clear layer."""
    paint = colours[opacity > WHITE // 2]
    if not paint.any():  # black strokes, or a black layer with a hole: people mark the smaller part
        return opacity if opacity.mean() < WHITE / 2 else WHITE - opacity
    is_one_colour = np.ptp(paint, axis=0).max() <= _NOISE * paint.max()
    return opacity if is_one_colour else WHITE - opacity


def _marked_by_colour(colours: np.ndarray) -> np.ndarray:
    values = colours.astype(np.float32)
    darkest = values.reshape(-1, values.shape[2])[values.sum(axis=2).argmin()]
    is_one_colour = (values == darkest).all()
    strength = np.abs(values if is_one_colour else values - darkest).max(axis=2)

    levels, places, areas = np.unique(strength, return_inverse=True, return_counts=True)
    is_object = np.bincount(places.ravel(), _is_in_a_patch(strength).ravel()) >= areas / 2
    if len(levels) <= _FEW_LEVELS:  # such as 0 and 1. Faint specks beside a strong level are what the best JPEG leaves
        is_marked = (levels > 0) & (is_object | (levels >= _NOISE * levels[-1]))
        return is_marked[places].reshape(strength.shape) * np.uint8(WHITE)
    if is_object.mean() > 0.5:  # a number for each object
        return (strength > 0) * np.uint8(WHITE)
    full = levels[is_object & (levels >= _FAINTEST_OBJECT * levels[-1])].min(initial=levels[-1])
    shares = strength / full
    return np.select([shares < _NOISE, shares > 1 - _NOISE], [0, WHITE], WHITE * shares).round().astype(np.uint8)


def _is_in_a_patch(values: np.ndarray) -> np.ndarray:
    """Return which pixels equal a neighbour in their row and one in their column."""
    padded = np.pad(values, 1, constant_values=-1)
    in_row = (values == padded[1:-1, :-2]) | (values == padded[1:-1, 2:])
    return in_row & ((values == padded[:-2, 1:-1]) | (values == padded[2:, 1:-1]))


def _shaded_share(marked: np.ndarray) -> float:
    return float(((marked > 0) & (marked < WHITE)).mean())
