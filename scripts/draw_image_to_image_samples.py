"""Draw the pictures of docs/image-to-image.md, from inputs that are in no data set.

    python scripts/draw_image_to_image_samples.py RUNS

RUNS holds the runs `facades`, `upscale`, `colour` and `inpaint`. The label maps are drawn here, and the cats are those
that a model generated for samples/cats.png.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torchvision.transforms.v2.functional import to_dtype, to_image

from ddpm_trainer import load
from ddpm_trainer.core.images import to_grid
from ddpm_trainer.data.derived_inputs import random_holes

_SAMPLES = Path(__file__).parents[1] / "samples"
_SIDE = 64
_COUNT = 8
_PADDING = 2
_ZOOM = 2

# The colours of pix2pix's facades.
_SKY, _WALL, _WINDOW, _DOOR = "#0006d9", "#0d3dfb", "#0075ff", "#00c9ff"
_SILL, _BALCONY, _CORNICE = "#68f898", "#b8ff38", "#ff4401"


def label_map(random: np.random.Generator) -> Image.Image:
    """Return the map of a building with a few floors, a cornice and a door, at twice the model's size."""
    side = 2 * _SIDE
    picture = Image.new("RGB", (side, side), _SKY)
    draw = ImageDraw.Draw(picture)
    top, (floors, bays) = int(random.integers(4, 20)), random.integers(3, 6, 2).tolist()
    draw.rectangle((4, top, side - 4, side), _WALL)
    draw.rectangle((4, top, side - 4, top + 5), _CORNICE)
    high, wide = (side - top - 8) / floors, (side - 16) / bays
    door = random.integers(bays)
    for floor, bay in np.ndindex(floors, bays):
        x, y = 8 + (bay + 0.25) * wide, top + 8 + (floor + 0.15) * high
        if (floor, bay) == (floors - 1, door):
            draw.rectangle((x, y, x + 0.5 * wide, side), _DOOR)
            continue
        draw.rectangle((x, y, x + 0.5 * wide, y + 0.6 * high), _WINDOW)
        colour, depth = (_BALCONY, 8) if floor == 1 and bay % 2 else (_SILL, 2)
        draw.rectangle((x - 2, y + 0.6 * high, x + 0.5 * wide + 2, y + 0.6 * high + depth), colour)
    return picture


def generated_cats() -> list[Image.Image]:
    sheet = Image.open(_SAMPLES / "cats.png").convert("RGB")
    lefts = (_PADDING + place * (_SIDE + _PADDING) for place in range(_COUNT))
    return [sheet.crop((left, _PADDING, left + _SIDE, _PADDING + _SIDE)) for left in lefts]


def save_rows(name: str, *rows: list[Image.Image] | list[Tensor]) -> None:
    """Write pictures, or tensors in 0..1, in rows."""
    tiles = [to_dtype(to_image(tile), scale=True).expand(3, -1, -1) for row in rows for tile in row]
    grid = to_grid(torch.stack(tiles), _COUNT)
    grid.resize((_ZOOM * grid.width, _ZOOM * grid.height), Image.Resampling.NEAREST).save(_SAMPLES / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    runs = parser.parse_args().runs

    def outputs(run: str, inputs: Sequence[Image.Image | Tensor]) -> list[Tensor]:
        model = load(runs / run)
        return [model.sample(input=given, seed=seed)[0] for seed, given in enumerate(inputs)]

    random, size = np.random.default_rng(0), (_SIDE, _SIDE)
    maps = [label_map(random).resize(size) for _ in range(_COUNT)]
    save_rows("facades.png", maps, outputs("facades", maps))

    cats = generated_cats()
    small = [cat.resize((_SIDE // 4, _SIDE // 4)) for cat in cats]
    save_rows("upscaling.png", [each.resize(size) for each in small], outputs("upscale", small))
    greys = [cat.convert("L") for cat in cats]
    save_rows("colouring.png", greys, outputs("colour", greys))
    known = ~random_holes(torch.arange(_COUNT), *size)
    holed = [torch.cat([to_image(cat) / 255 * kept, kept]) for cat, kept in zip(cats, known, strict=True)]
    save_rows("filling-holes.png", [each[:3] for each in holed], outputs("inpaint", holed))


if __name__ == "__main__":
    main()
