"""The sizes of aspect-ratio buckets, and the choice of one for an image."""

import math
from collections.abc import Sequence

Size = tuple[int, int]
"""Height and width."""

_USUAL_STEP = 64  # pixels, as Stable Diffusion's trainers have it
_FEWEST_STEPS_IN_A_SIDE = 4
_MOST_OBLONG = 4


def bucket_sizes(image_size: Size, multiple: int = 1) -> tuple[Size, ...]:
    """Return `image_size`, and the largest sizes within its area, from the widest to the tallest.

    Their sides are multiples of 64, or of a smaller power of 2 for images of under 256 px, and of `multiple`.
    """
    area = math.prod(image_size)
    finest = 2 ** int(math.log2(max(1, math.isqrt(area) // _FEWEST_STEPS_IN_A_SIDE)))
    step = math.lcm(min(_USUAL_STEP, finest), multiple)
    shorter_sides = range(step, math.isqrt(area) + 1, step)
    wide = [(side, area // side // step * step) for side in shorter_sides]
    sizes = {size for short, long in wide if long <= _MOST_OBLONG * short for size in ((short, long), (long, short))}
    of_other_shapes = [size for size in sizes if size[0] * image_size[1] != size[1] * image_size[0]]
    return tuple(sorted([image_size, *of_other_shapes], key=_log_ratio))


def nearest_bucket(size: Size, buckets: Sequence[Size]) -> Size:
    """Return the bucket whose crop loses the least of an image."""
    return min(buckets, key=lambda bucket: abs(_log_ratio(bucket) - _log_ratio(size)))


def _log_ratio(size: Size) -> float:
    return math.log(size[0] / size[1])
