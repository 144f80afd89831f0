"""A picture for each set, with every entrant's first samples side by side at equal times."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from benchmarks.race.entrants import Entrant
from benchmarks.race.sets import to_floats
from ddpm_trainer.core.images import save_png, to_grid

_SAMPLES_IN_A_STRIP = 12
_FONT_SIZE = 13
_CAPTION_HEIGHT = 20  # pixels


def write_sheets(entrants: list[Entrant], work: Path) -> None:
    """Write SET.png under `work`, from the samples that are there. The shortest times come first."""
    strips: dict[str, list[np.ndarray]] = defaultdict(list)
    moments = [(moment, entrant) for entrant in entrants for moment in entrant.moments if entrant.seed == 0]
    for moment, entrant in sorted(moments, key=lambda pair: pair[0]):
        if (path := entrant.samples_file(moment, work)).exists():
            of_the_run = "" if moment == entrant.minutes else f" of its {entrant.minutes:g}"
            caption = f"{entrant.name}, after {moment:g} minutes{of_the_run}"
            strips[str(entrant.images)].append(captioned_strip(np.load(path), caption))
    for images, its_strips in strips.items():
        save_png(Image.fromarray(np.concatenate(its_strips)), work / f"{images}.png")


def captioned_strip(pixels: np.ndarray, caption: str) -> np.ndarray:
    """Return the first samples in a row under a caption, as uint8 [height, width, 3]."""
    row = to_grid(to_floats(pixels[:_SAMPLES_IN_A_STRIP]), _SAMPLES_IN_A_STRIP)
    strip = Image.new("RGB", (row.width, _CAPTION_HEIGHT + row.height), "white")
    strip.paste(row, (0, _CAPTION_HEIGHT))
    ImageDraw.Draw(strip).text((2, _CAPTION_HEIGHT / 2), caption, "black", anchor="lm", font_size=_FONT_SIZE)
    return np.asarray(strip)
