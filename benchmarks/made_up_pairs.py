"""Train on shapes whose grey level names their colour, and measure the error on new ones.

    python -m benchmarks.made_up_pairs --out results/shapes -- --minutes 1 --flip

What follows the -- goes to `train`. The large picture has many more shapes than any in training, and needs tiles.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from benchmarks.common import new_parser
from ddpm_trainer.cli.main import main as run_command

_COLOURS = {60: (230, 30, 30), 120: (30, 200, 60), 180: (40, 70, 240), 240: (240, 220, 40)}
_BACKGROUND = (20, 20, 20)
_SIDE = 32
_LARGE_SIZE = (150, 97)
_PIXELS_TO_A_SHAPE = 500
_SHAPE_SIDES = (7, 16)
_NEW_PAIRS = 50


def write_pairs(folder: Path, count: int, size: tuple[int, int], random: np.random.Generator) -> None:
    """Write inputs to folder/greys, and their images to folder/colours."""
    for number in range(count):
        grey, colour = Image.new("L", size), Image.new("RGB", size, _BACKGROUND)
        for _ in range(size[0] * size[1] // _PIXELS_TO_A_SHAPE):
            level = int(random.choice(list(_COLOURS)))
            corner = random.integers(0, np.subtract(size, _SHAPE_SIDES[0]))
            box = [*corner.tolist(), *(corner + random.integers(*_SHAPE_SIDES, 2)).tolist()]
            shape = random.choice(["ellipse", "rectangle"])
            getattr(ImageDraw.Draw(grey), shape)(box, fill=level)
            getattr(ImageDraw.Draw(colour), shape)(box, fill=_COLOURS[level])
        for name, picture in (("greys", grey), ("colours", colour)):
            (folder / name).mkdir(parents=True, exist_ok=True)
            picture.save(folder / name / f"{number}.png")


def mean_error(run: Path, folder: Path) -> float:
    """Return the mean absolute error, of 255, of the run's outputs for a folder's inputs."""
    _succeed("sample", run, "--input", folder / "greys", "--out", folder / "outputs", "--overwrite")
    pairs = [(path, folder / "outputs" / path.name) for path in (folder / "colours").iterdir()]
    return float(np.mean([np.abs(np.asarray(Image.open(a), int) - np.asarray(Image.open(b))) for a, b in pairs]))


def _succeed(*arguments: object) -> None:
    if status := run_command(list(map(str, arguments))):
        raise SystemExit(status)


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--pairs", type=int, default=300)
    parser.add_argument("training", nargs="*", help="flags for `train`")
    flags = parser.parse_args(arguments)
    out, random = flags.out, np.random.default_rng(0)
    write_pairs(out / "training", flags.pairs, (_SIDE, _SIDE), random)
    write_pairs(out / "new", min(flags.pairs, _NEW_PAIRS), (_SIDE, _SIDE), random)
    write_pairs(out / "large", 1, _LARGE_SIZE, random)

    data = ["--data", out / "training/colours", "--condition-data", out / "training/greys"]
    _succeed("train", *data, "--out", out / "run", *flags.training)
    errors = {name: mean_error(out / "run", out / name) for name in ("new", "large")}
    print(f"Mean error of 255: {errors['new']:.2f} on new inputs, {errors['large']:.2f} on the large picture")


if __name__ == "__main__":
    main()
