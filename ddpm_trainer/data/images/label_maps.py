"""Resizing a picture so that it still says the same: a drawing keeps its lines, and a label map its classes."""

import numpy as np
from PIL import Image

from ddpm_trainer.data.images.decode import array_of

_AS_LABELS = "as labels"
_FEW_COLOURS = 128
_MOST_COLOURS = 4096
_LEAST_FLAT_SHARE = 0.5
_LEAST_INK = 0.5  # of the range; a fainter line is a class number, which an average would lose

Box = tuple[float, float, float, float]
"""Left, top, right and bottom."""


def filter_for(image: Image.Image, asked: str, cell: float) -> str:
    """Return how to resize an image if `cell` pixels to a side are to become one: by a filter's name, or as labels."""
    if asked == "auto":
        return _AS_LABELS if _is_label_map(image, cell) else "bicubic"
    if asked == "labels":
        return "nearest" if _has_few_flat_colours(image, _FEW_COLOURS) else "bicubic"
    return asked


def resized_by(
    how: str, image: Image.Image, size: tuple[int, int], box: Box | None = None, gap: float | None = None
) -> Image.Image:
    """Resize as `filter_for` has said. The other arguments are those of Pillow's `resize`."""
    if how == _AS_LABELS:
        return _resized_labels(image, size, box)
    return image.resize(size, Image.Resampling[how.upper()], box, gap)


def flat_share(pixels: np.ndarray) -> float:
    """Return the share of [..., width, channels] pixels that have the very colour of their neighbour."""
    is_flat = (pixels[..., 1:, :] == pixels[..., :-1, :]).all(axis=-1)
    return float(is_flat.mean()) if is_flat.size else 1.0


def _has_few_flat_colours(image: Image.Image, most: int) -> bool:
    return image.getcolors(most) is not None and flat_share(array_of(image)) >= _LEAST_FLAT_SHARE


def _is_label_map(image: Image.Image, cell: float) -> bool:
    """Return whether the image consists of flat regions, if `cell` pixels to a side are to become one.

    A drawing is none: most of its ink is in strokes that are thinner than that, and only an average shows them all.
    """
    if not _has_few_flat_colours(image, _MOST_COLOURS):
        return False
    pixels = array_of(image)
    firsts, numbers, areas = _numbered(pixels)
    if len(areas) > _FEW_COLOURS:  # then they must be regions, and not the shades of a subject on a plain ground
        is_region = np.bincount(numbers.ravel(), _run_lengths(numbers).ravel() > 1) >= areas / 2
        if is_region.mean() < _LEAST_FLAT_SHARE:
            return False
    colours = pixels.reshape(-1, pixels.shape[2])[firsts].astype(float)
    paper = areas.argmax()
    has_ink = np.abs(colours - colours[paper]).max() >= _LEAST_INK * (1 if image.mode == "F" else 255)
    return not (has_ink and _is_thin(numbers, cell)[numbers != paper].mean() > 0.5)


def _resized_labels(image: Image.Image, size: tuple[int, int], box: Box | None) -> Image.Image:
    """Resize by nearest neighbours, which makes no new colour, but let a thin line take each pixel that it crosses."""
    resized = image.resize(size, Image.Resampling.NEAREST, box)
    left, top, right, bottom = box or (0, 0, *image.size)
    cell = min((right - left) / size[0], (bottom - top) / size[1])
    if cell <= 1:
        return resized
    pixels = array_of(image)
    firsts, numbers, areas = _numbered(pixels)
    ys, xs = np.nonzero(_is_thin(numbers, cell) & (numbers != areas.argmax()))
    rows = np.floor((ys + 0.5 - top) * size[1] / (bottom - top)).astype(int)
    columns = np.floor((xs + 0.5 - left) * size[0] / (right - left)).astype(int)
    is_inside = (rows >= 0) & (rows < size[1]) & (columns >= 0) & (columns < size[0])
    keys, counts = np.unique(((rows * size[0] + columns) * len(areas) + numbers[ys, xs])[is_inside], return_counts=True)
    # Less than most of a crossing is a corner of some region. Of several lines, the boldest comes last and stays.
    order = counts.argsort(kind="stable")
    places, chosen = np.divmod(keys[order][counts[order] >= 0.75 * cell], len(areas))

    result = np.array(resized)
    result.reshape(-1, pixels.shape[2])[places] = pixels.reshape(-1, pixels.shape[2])[firsts[chosen]]
    return Image.frombytes(image.mode, size, result.tobytes())


def _numbered(pixels: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return where each colour is first met, the number of each pixel's colour, and the area of each colour."""
    codes = pixels[..., 0] if pixels.shape[2] == 1 else pixels @ 256 ** np.arange(pixels.shape[2])
    _, firsts, numbers, areas = np.unique(codes, return_index=True, return_inverse=True, return_counts=True)
    return firsts, numbers.reshape(codes.shape), areas


def _is_thin(numbers: np.ndarray, cell: float) -> np.ndarray:
    return np.minimum(_run_lengths(numbers), _run_lengths(numbers.T).T) < cell


def _run_lengths(numbers: np.ndarray) -> np.ndarray:
    """Return for each pixel the length of the stretch of its colour in its row."""
    lengths = np.diff(np.flatnonzero(np.diff(numbers, axis=1, prepend=-1)), append=numbers.size)
    return np.repeat(lengths, lengths).reshape(numbers.shape)
