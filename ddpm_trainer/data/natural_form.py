"""What a set's images say about the size, the depth and the channels at which to read it."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.data.entries import Container, Unusable, all_entries, count_entries
from ddpm_trainer.data.images.measurements import Depth, depth_of
from ddpm_trainer.data.images.resize import Target, measure_entry, resize_entry
from ddpm_trainer.data.images.value_ranges import ValueRanges

_ASKED_FOR_DEPTH = 64
_ASKED_FOR_COLOUR = 400
_MOST_IN_COLOUR = 0.05  # of a set that counts as grey
_THUMBNAIL_SIDE = 32


def usual_depth(containers: Sequence[Container]) -> Depth:
    """Return the depth of most of the first images, so that a stray preview among scans does not decide."""
    depths: Counter[Depth] = Counter()
    for entry in islice((entry for entry in all_entries(containers) if entry.expected), _ASKED_FOR_DEPTH):
        with suppress(Unusable):
            depths[depth_of(entry)] += 1
    bits = 16 if 2 * sum(count for depth, count in depths.items() if depth.bits == 16) > depths.total() else 8
    return max(depths, key=depths.__getitem__, default=Depth(3))._replace(bits=bits)


def natural_shape(
    containers: Sequence[Container], default_side: int, one_pixel: Target, *, halved: bool
) -> tuple[int, int, int]:
    """Return the images' own size if all have one small size, or else the default, with 1 channel or 3."""
    default_size = (default_side, default_side)
    sizes: set[tuple[int, int]] = set()  # two of them mean the default size
    across = 2 if halved else 1  # the pictures in a file
    all_grey = True
    with ProgressBar("reading sizes", count_entries(containers), "file") as bar:
        for entry in all_entries(containers):
            if entry.expected:
                bar.advance()
            size_is_open = len(sizes) < 2
            with suppress(Unusable):
                (height, width), grey = measure_entry(entry, across * default_side if size_is_open else 0)
                size = (height, width // across)
                # A large image brings a second size with it, and so settles the matter by itself.
                new_sizes = {size} if max(size) <= default_side else {size, default_size}
                changes_size = size_is_open and not new_sizes <= sizes
                changes_channels = all_grey and not grey
                if changes_size or changes_channels:
                    resize_entry(entry, one_pixel)  # raises for a file that will be skipped: it has no say
                    sizes |= new_sizes
                    all_grey = all_grey and grey
            if len(sizes) > 1 and not all_grey:
                break
    height, width = sizes.pop() if len(sizes) == 1 else default_size
    return height, width, 1 if all_grey else 3


def is_nearly_grey(containers: Sequence[Container], ranges: ValueRanges) -> bool:
    """Return whether at most a few images show any colour, as in scans of which some have a coloured overlay."""
    count = count_entries(containers)
    stride = math.ceil(count / _ASKED_FOR_COLOUR) or 1
    thumbnail = Target(_THUMBNAIL_SIDE, _THUMBNAIL_SIDE, 1, "pad", ranges=ranges)
    in_colour = 0
    for entry in islice(all_entries(containers), 0, None, stride):
        with suppress(Unusable):
            in_colour += resize_entry(entry, thumbnail).lost_colour
        if in_colour > _MOST_IN_COLOUR * count / stride:
            return False
    return True
