"""Covering a picture of any size with overlapping tiles of one size, and blending what is made of each.

Blending a denoiser's estimates at every step, on one noisy picture, is MultiDiffusion (Bar-Tal et al., 2023,
arXiv 2302.08113).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor

_LEAST_OVERLAP = 0.25  # of a tile's side
_TILES_OF_CONTEXT = 2  # on each side of a block


class Window(NamedTuple):
    """A rectangle in a picture."""

    top: int
    left: int
    height: int
    width: int

    def of(self, images: Tensor) -> Tensor:
        """Return a view of that part of [..., height, width]."""
        return images[..., self.top : self.top + self.height, self.left : self.left + self.width]

    def times(self, factor: int) -> "Window":
        """Return the same rectangle in a picture that is this many times as large."""
        return Window(*(factor * number for number in self))

    def inside(self, outer: "Window") -> "Window":
        """Return the same rectangle, measured from the corner of another."""
        return self._replace(top=self.top - outer.top, left=self.left - outer.left)


class Block(NamedTuple):
    """A part of a picture that is sampled by itself, so that memory does not depend on the picture's size."""

    area: Window
    tiles: list[Window]
    """They cover the area, and are measured from its corner."""
    kept: Window
    """The part of the area that goes into the picture. The rest is there so that it agrees with its neighbours."""


def tile_starts(length: int, tile: int, multiple: int) -> list[int]:
    """Return where tiles begin along one side, evenly spread from end to end. All is in multiples of `multiple`."""
    room = (length - tile) // multiple
    longest_step = max(1, math.floor((1 - _LEAST_OVERLAP) * tile / multiple))
    steps = math.ceil(room / longest_step)
    return [multiple * (room * step // max(1, steps)) for step in range(steps + 1)]


def blocks(
    size: tuple[int, int], tile: tuple[int, int], multiple: int, block_side: int, *, wraps: bool = False
) -> Iterator[Block]:
    """Yield blocks whose kept parts make up a picture of that size, and have sides of about `block_side` at most.

    If the picture `wraps`, their areas reach past its edges, where its tiles repeat.
    """
    spans = _wrapped_spans if wraps else _spans
    down, across = (list(spans(length, side, multiple, block_side)) for length, side in zip(size, tile, strict=True))
    for (tops, rows), (lefts, columns) in product(down, across):
        area = Window(tops[0], lefts[0], tops[-1] + tile[0] - tops[0], lefts[-1] + tile[1] - lefts[0])
        tiles = [Window(top, left, *tile).inside(area) for top, left in product(tops, lefts)]
        yield Block(area, tiles, kept=Window(rows.start, columns.start, len(rows), len(columns)))


def _spans(length: int, tile: int, multiple: int, block_side: int) -> Iterator[tuple[list[int], range]]:
    """Yield, for each block along one side, where its tiles begin and what it keeps."""
    starts = tile_starts(length, tile, multiple)
    count = min(len(starts), math.ceil(length / block_side))
    bounds = [*starts, length]
    for first, end in pairwise(len(starts) * block // count for block in range(count + 1)):
        yield starts[max(0, first - _TILES_OF_CONTEXT) : end + _TILES_OF_CONTEXT], range(bounds[first], bounds[end])


def _wrapped_spans(length: int, tile: int, multiple: int, block_side: int) -> Iterator[tuple[list[int], range]]:
    """Yield the same along a side whose two ends meet."""
    period = tile_starts(length + tile, tile, multiple)[:-1]
    reach = _TILES_OF_CONTEXT * tile
    turns = range(-math.ceil((reach + tile) / length), math.ceil(reach / length) + 1)
    starts = [turn * length + start for turn in turns for start in period]
    count = math.ceil(length / block_side)
    for first, end in pairwise(length * block // count for block in range(count + 1)):
        yield [start for start in starts if first - reach - tile < start < end + reach], range(first, end)


def blend(tiles: Sequence[Window], compute: Callable[[Sequence[Window]], Tensor], batch_size: int) -> Tensor:
    """Return the [1, channels, height, width] that the tiles cover.

    `compute` gives [n, channels, tile height, tile width] for n of them. A tile's weight falls to nothing at its edges.
    """
    height, width = tiles[-1].top + tiles[-1].height, tiles[-1].left + tiles[-1].width
    total = weights = bump = torch.empty(0)
    for first in range(0, len(tiles), batch_size):
        windows = tiles[first : first + batch_size]
        values = compute(windows)
        if not first:
            total, weights = values.new_zeros(1, values.shape[1], height, width), values.new_zeros(height, width)
            bump = torch.outer(*(_bump(side).to(values) for side in values.shape[2:]))
        for window, tile in zip(windows, values, strict=True):
            window.of(total).add_(bump * tile)
            window.of(weights).add_(bump)
    return total.div_(weights)


def _bump(side: int) -> Tensor:
    """Return a Hann window, taken at the middle of each pixel so that it is nowhere zero."""
    return torch.sin(math.pi * (torch.arange(side) + 0.5) / side) ** 2
