"""A run's grids in the order of their steps, for the report's slider and as an animation."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from PIL import Image, ImageDraw

from ddpm_trainer.core.outputs import Save, write_output
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.layout import RunFolder, step_of

T = TypeVar("T")

_MOST_FRAMES = 100
_FRAME_MILLISECONDS = 400
_LAST_FRAME_MILLISECONDS = 2000
_ANIMATION_SIDE = 384  # pixels; a smaller grid is enlarged

_BAND_HEIGHT = 22  # pixels
_FONT_SIZE = 14


class Grid(NamedTuple):
    """One grid of samples."""

    path: Path
    picture: Image.Image
    step: int | None
    """None if its file does not say."""

    @property
    def title(self) -> str:
        return self.path.name if self.step is None else f"step {self.step:,}"


def read_grids(files: RunFolder, most: int) -> list[Grid]:
    """Return up to `most` of the milestones' grids and the previews, evenly spread, the oldest first."""
    milestones = list(_milestone_grids(files, most))
    previews = []
    if all(grid.step is not None for grid in milestones):  # or else their order is unknown
        for step, path in spread(sorted(files.numbered("preview", "png").items()), most):
            with suppress(OSError):
                previews.append(Grid(path, _read(path), step))
    grids = sorted([*milestones, *previews], key=lambda grid: grid.step or 0) if previews else milestones
    return list(spread(grids, most))


def _milestone_grids(files: RunFolder, most: int) -> Iterator[Grid]:
    for _, path in spread(sorted(files.numbered("sample", "png").items()), most):
        with suppress(OSError):
            picture = _read(path)
            yield Grid(path, picture, step_of(picture))


def _read(path: Path) -> Image.Image:
    with Image.open(path, formats=["PNG"]) as picture:
        return picture.copy()


def write_animation(files: RunFolder, path: Path, *, overwrite: bool) -> None:
    """Write the grids as a GIF, each under its step."""
    grids = read_grids(files, _MOST_FRAMES)
    if not grids:
        raise TrainerError(f"{files.path} has no grids of samples to animate.")
    size = enlarged(grids[-1].picture, _ANIMATION_SIDE).size  # the others differ if --num-samples was changed
    frames = [with_captions(grid.picture.resize(size, Image.Resampling.NEAREST), [grid.title]) for grid in grids]
    write_output(path, as_gif(frames, _FRAME_MILLISECONDS), overwrite=overwrite)


def as_gif(frames: Sequence[Image.Image], milliseconds: int) -> Save:
    """Return how to write an endless animation, which dwells on its last frame."""
    first, *rest = frames
    durations = [*[milliseconds] * len(rest), _LAST_FRAME_MILLISECONDS]
    duration = durations if rest else _LAST_FRAME_MILLISECONDS  # Pillow takes no list for a single frame
    return partial(first.save, format="GIF", save_all=True, append_images=rest, duration=duration, loop=0, disposal=2)


def spread(items: Sequence[T], most: int) -> Sequence[T]:
    """Return up to `most` of the items, evenly spread, with the first and the last."""
    if len(items) <= most:
        return items
    last = len(items) - 1
    return [items[index * last // (most - 1)] for index in range(most)]


def enlarged(picture: Image.Image, least_width: int) -> Image.Image:
    """Return a picture at the least whole multiple of its size that is so wide, with its pixels kept sharp."""
    factor = math.ceil(least_width / picture.width)
    return picture.resize((factor * picture.width, factor * picture.height), Image.Resampling.NEAREST)


def with_captions(picture: Image.Image, captions: Sequence[str]) -> Image.Image:
    """Return an RGB picture under a band with a caption for each of its equal columns."""
    sheet = Image.new("RGB", (picture.width, _BAND_HEIGHT + picture.height), "white")
    with_alpha = picture.convert("RGBA")
    sheet.paste(with_alpha, (0, _BAND_HEIGHT), mask=with_alpha)
    for column, caption in enumerate(captions):
        middle = ((column + 0.5) * picture.width / len(captions), _BAND_HEIGHT / 2)
        ImageDraw.Draw(sheet).text(middle, caption, "black", anchor="mm", font_size=_FONT_SIZE)
    return sheet
