"""The names of the files in a run folder, and a grid's note of its step. `info` uses this, so it needs no torch."""

import re
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ddpm_trainer.core.files import atomic_write

_STEP_KEY = "step"


class RunFiles:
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
