"""A grid's PNG file, which notes its own step, since the checkpoint beside it may be pruned."""

from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ddpm_trainer.core.files import atomic_write

_STEP_KEY = "step"


def write_grid(grid: Image.Image, path: Path, step: int) -> None:
    notes = PngInfo()
    notes.add_text(_STEP_KEY, str(step))
    with atomic_write(path) as file:
        grid.save(file, "PNG", pnginfo=notes)


def step_of(grid: Image.Image) -> int | None:
    """Return the step of a grid that has been opened. Release 1 noted none."""
    text = str(grid.info.get(_STEP_KEY))
    return int(text) if text.isdecimal() else None
