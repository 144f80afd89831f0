"""Made-up pictures that have shapes to be known by, which noise has not."""

import numpy as np
from PIL import Image, ImageDraw

_CANVAS = 128
_SHAPES = 10


def scene(seed, size=(32, 32)):
    """Some shapes on a gradient, in RGB. `size` is (height, width), and a seed shows the same scene at any."""
    random = np.random.default_rng(seed)
    down, across = np.mgrid[:_CANVAS, :_CANVAS, :1][:2] / _CANVAS
    base, to_bottom, to_right = random.uniform(80, 170, 3), *random.uniform(-40, 40, (2, 3))
    picture = Image.fromarray((base + down * to_bottom + across * to_right).astype(np.uint8))
    draw = ImageDraw.Draw(picture)
    for number in range(_SHAPES):
        # Dark and light take turns, so that the shapes also show in grey.
        colour = tuple((random.integers(0, 100, 3) + 150 * (number % 2)).tolist())
        middle, radii = random.uniform(0.15, 0.85, 2) * _CANVAS, random.uniform(0.07, 0.22, 2) * _CANVAS
        if corners := int(random.choice([0, 3, 4])):
            circle = (*middle, radii.max())
            draw.regular_polygon(circle, corners, rotation=random.uniform(0, 360), fill=colour)
        else:
            draw.ellipse([*(middle - radii), *(middle + radii)], fill=colour)
    return picture.resize(size[::-1], Image.Resampling.BICUBIC)
