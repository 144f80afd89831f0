"""A run's grids in the order of their steps, for the report's slider and as an animation."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from PIL import Image

from ddpm_trainer.core.outputs import write_output
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.report.captions import enlarged, with_captions
from ddpm_trainer.storage.grids import step_of
from ddpm_trainer.storage.headers import read_header
from ddpm_trainer.storage.layout import RunFiles

T = TypeVar("T")

_MOST_FRAMES = 100
_FRAME_MILLISECONDS = 400
_LAST_FRAME_MILLISECONDS = 2000
_ANIMATION_SIDE = 384  # pixels; a smaller grid is enlarged


class Grid(NamedTuple):
    """One grid of samples."""

    path: Path
    picture: Image.Image
    step: int | None
    """None for a grid of release 1 whose checkpoint is gone."""

    @property
    def title(self) -> str:
        return self.path.name if self.step is None else f"step {self.step:,}"


def read_grids(files: RunFiles, most: int) -> list[Grid]:
    """Return up to `most` of the milestones' grids and the previews, evenly spread, the oldest first."""
    milestones = list(_milestone_grids(files, most))
    previews = []
    if all(grid.step is not None for grid in milestones):  # or else their order is unknown
        for step, path in spread(sorted(files.numbered("preview", "png").items()), most):
            with suppress(OSError):
                previews.append(Grid(path, _read(path), step))
    grids = sorted([*milestones, *previews], key=lambda grid: grid.step or 0) if previews else milestones
    return list(spread(grids, most))


def _milestone_grids(files: RunFiles, most: int) -> Iterator[Grid]:
    for number, path in spread(sorted(files.numbered("sample", "png").items()), most):
        with suppress(OSError):
            picture = _read(path)
            step = step_of(picture)
            with suppress(OSError, TrainerError):
                step = step or read_header(files.milestone(number)).step
            yield Grid(path, picture, step)


def _read(path: Path) -> Image.Image:
    with Image.open(path, formats=["PNG"]) as picture:
        return picture.copy()


def write_animation(files: RunFiles, path: Path, *, overwrite: bool) -> None:
    """Write the grids as a GIF, each under its step."""
    grids = read_grids(files, _MOST_FRAMES)
    if not grids:
        raise TrainerError(f"{files.path} has no grids of samples to animate.")
    size = enlarged(grids[-1].picture, _ANIMATION_SIDE).size  # the others differ if --num-samples was changed
    first, *rest = (with_captions(grid.picture.resize(size, Image.Resampling.NEAREST), [grid.title]) for grid in grids)
    durations = [*[_FRAME_MILLISECONDS] * len(rest), _LAST_FRAME_MILLISECONDS]
    save = partial(first.save, format="GIF", save_all=True, append_images=rest, loop=0)
    write_output(path, partial(save, duration=durations if rest else 0), overwrite=overwrite)


def spread(items: Sequence[T], most: int) -> Sequence[T]:
    """Return up to `most` of the items, evenly spread, with the first and the last."""
    if len(items) <= most:
        return items
    last = len(items) - 1
    return [items[index * last // (most - 1)] for index in range(most)]
