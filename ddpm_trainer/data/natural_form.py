"""What some of a set's images say about the depth and the channels at which to read it."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice

from ddpm_trainer.data.entries import Container, Entry, Unusable, all_entries, count_entries
from ddpm_trainer.data.images.measurements import Depth, depth_of
from ddpm_trainer.data.images.resize import Target, resize_entry
from ddpm_trainer.data.images.value_ranges import ValueRanges

_ASKED_FOR_DEPTH = 64
_ASKED_FOR_COLOUR = 400
_MOST_IN_COLOUR = 0.05  # of a set that counts as grey
_THUMBNAIL_SIDE = 32


def usual_depth(entries: Iterable[Entry]) -> Depth:
    """Return the depth of most of the first images, so that a stray preview among scans does not decide."""
    depths: Counter[Depth] = Counter()
    for entry in islice((entry for entry in entries if entry.expected), _ASKED_FOR_DEPTH):
        with suppress(Unusable):
            depths[depth_of(entry)] += 1
    bits = 16 if 2 * sum(count for depth, count in depths.items() if depth.bits == 16) > depths.total() else 8
    return max(depths, key=depths.__getitem__, default=Depth(3))._replace(bits=bits)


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
