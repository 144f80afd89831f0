"""The table of the results, and a picture of each set's samples."""

from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import Row
from benchmarks.race.sheets import captioned_strip
from ddpm_trainer.core.images import save_png

_HEADER = [
    "Set",
    "Minutes",
    "Widths x depth",
    "Parameters",
    "Examples",
    "Distance",
    "KID",
    "Coverage",
    "Colour",
]


def table_of(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    """Return a header, and a line for each network at each length. Several seeds share a line."""

    def place(row: Row) -> tuple[int, str, float, int]:
        side = int(row["images"].rpartition("-")[2])
        return side, row["images"], row["minutes"], row["parameters"]

    ordered = sorted(rows, key=lambda row: (place(row), row["seed"]))
    return _HEADER, [_line(list(seeds)) for _, seeds in groupby(ordered, place)]


def _line(seeds: list[Row]) -> list[str]:
    first = seeds[0]
    return [
        first["images"],
        f"{first['minutes']:g}",
        first["network"],
        f"{first['parameters'] / 1e6:.2f}M",
        f"{round(first['steps'] * first['batch_size'], -3):,}",
        ", ".join(f"{row['frechet']:,.0f}" for row in seeds),
        ", ".join(f"{row['kid']:.0f}" for row in seeds),
        ", ".join(f"{row['coverage']:.2f}" for row in seeds),
        ", ".join(f"{row['colour']:.2f}" for row in seeds),
    ]


def write_sheet(runs: Path) -> None:
    """Write a picture beside that folder of runs, with a strip of each run's first samples. The shortest come first."""
    paths = sorted(runs.glob("*/samples.npy"), key=lambda path: (float(path.parent.name.partition("min")[0]), path))
    if strips := [captioned_strip(np.load(path), path.parent.name) for path in paths]:
        save_png(Image.fromarray(np.concatenate(strips)), runs.with_name(f"{runs.name}.png"))
