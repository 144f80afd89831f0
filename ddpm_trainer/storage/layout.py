"""A run folder: the names of its files, a grid's note of its step, and its place beside the data.

Our own pictures must stay out of a run's data, where they would change it and so end the run's resuming.
"""

import re
from contextlib import suppress
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ddpm_trainer.config.given import DATA_KEYS
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.core.files import atomic_write
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.migrate import read_any_config

_STEP_KEY = "step"


class RunFolder:
    """The paths of a run's files, whether or not they exist. docs/format.md describes them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.log = path / "metrics.jsonl"
        self.rolling_save = path / "model-last.pt"
        self.healthy_save = path / "model-healthy.pt"
        self.divergence = path / "diverged.json"
        self.base = path / "base.pt"
        self.guide = path / "guide.pt"
        self.report = path / "report.html"
        self.data_notes = path / ".data.json"
        self.real_images = path / ".real-images.png"
        self.scores = path / "evaluation/scores.json"
        self.copies = path / "evaluation/copies.png"
        self.matches = path / "evaluation/copies.csv"
        self.lock = path / ".ddpm-trainer.lock"

    def milestone(self, number: int) -> Path:
        return self.path / f"model-{number}.pt"

    def grid(self, number: int) -> Path:
        return self.path / f"sample-{number}.png"

    def preview(self, step: int) -> Path:
        return self.path / f"preview-{step}.png"

    def numbered(self, stem: str, suffix: str) -> dict[int, Path]:
        """Return the files called stem-N.suffix by N, highest first."""
        matches = (re.fullmatch(rf"{stem}-([1-9][0-9]*)\.{suffix}", path.name) for path in self.path.glob(f"{stem}-*"))
        return dict(sorted(((int(match[1]), self.path / match[0]) for match in matches if match), reverse=True))

    def place_in_config(self, key: str) -> str | None:
        """Return where the last launch saw its data, a base model or an autoencoder, if config.toml says."""
        with suppress(TrainerError):
            if isinstance(place := read_any_config(self.config).get(key), str):
                return place
        return None

    def milestones(self) -> dict[int, Path]:
        """Return the milestones' checkpoints by number, highest first."""
        return self.numbered("model", "pt")


def write_grid(grid: Image.Image, path: Path, step: int) -> None:
    notes = PngInfo()
    notes.add_text(_STEP_KEY, str(step))
    with atomic_write(path) as file:
        grid.save(file, "PNG", pnginfo=notes)


def step_of(grid: Image.Image) -> int | None:
    """Return the step of a grid that has been opened, if it notes one."""
    text = str(grid.info.get(_STEP_KEY))
    return int(text) if text.isdecimal() else None


def warning_of_output_in_data(out: Path, settings: Layer) -> str | None:
    """Return a warning if pictures in the folder `out` would be read as data by a run with these settings."""
    if data := _data_that_reads(out, settings):
        return f"{out} is inside the run's data, {data}. The run cannot resume until these pictures are moved out."
    return None


def refuse_run_folder_in_data(folder: RunFolder, settings: Layer) -> None:
    """Raise if a new run would take a folder with some of its data in it. Readers pass over run folders."""
    holds_files = any(not path.name.startswith(".") for path in folder.path.glob("*"))
    if holds_files and (data := _data_that_reads(folder.path, settings)):
        raise TrainerError(
            f"The run folder cannot be the data folder or a part of it, and {folder.path} holds files of {data}. "
            "Choose another --out."
        )


def _data_that_reads(folder: Path, settings: Layer) -> Path | None:
    """Return the data folder whose reader enters `folder`, if there is one."""
    folder = folder.resolve()
    for data in (Path(settings.flat[key]).resolve() for key in DATA_KEYS if key in settings.flat):
        on_the_way = [path for path in (folder, *folder.parents) if data in path.parents]
        if folder.is_relative_to(data) and not any(map(_is_passed_over, on_the_way)):
            return data
    return None


def _is_passed_over(path: Path) -> bool:
    folder = RunFolder(path)
    return path.name.startswith(".") or (folder.config.exists() and folder.log.exists())
