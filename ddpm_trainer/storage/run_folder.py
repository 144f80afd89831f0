"""The names in a run folder, and which checkpoint there is the newest."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.checkpoints import Checkpoint, DamagedCheckpoint, read_checkpoint


@dataclass
class Found:
    path: Path | None = None
    checkpoint: Checkpoint | None = None
    damaged: dict[Path, str] = field(default_factory=dict)
    """The files that were passed over, with the reasons."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.log = path / "config.toml", path / "metrics.jsonl"
        self.rolling_save, self.lock = path / "model-last.pt", path / ".ddpm-trainer.lock"
        self.base, self.report, self.scores = path / "base.pt", path / "report.html", path / "evaluation/scores.json"
        self.guide = path / "guide.pt"

    def milestone(self, number: int) -> Path:
        return self.path / f"model-{number}.pt"

    def grid(self, number: int) -> Path:
        return self.path / f"sample-{number}.png"

    def preview(self, step: int) -> Path:
        return self.path / f"preview-{step}.png"

    def numbered(self, stem: str, suffix: str) -> dict[int, Path]:
        """The files called stem-N.suffix, highest N first."""
        matches = (re.fullmatch(rf"{stem}-([1-9][0-9]*)\.{suffix}", path.name) for path in self.path.glob(f"{stem}-*"))
        return dict(sorted(((int(match[1]), self.path / match[0]) for match in matches if match), reverse=True))

    def milestones(self) -> dict[int, Path]:
        return self.numbered("model", "pt")

    def newest(self) -> Found:
        """The good checkpoint with the highest step. At equal steps a milestone wins."""
        found = Found()

        def consider(path: Path) -> Checkpoint | None:
            try:
                checkpoint = read_checkpoint(path)
            except DamagedCheckpoint as error:
                found.damaged[path] = str(error)
                return None
            if found.checkpoint is None or checkpoint["step"] > found.checkpoint["step"]:
                found.path, found.checkpoint = path, checkpoint
            return checkpoint

        for number, path in self.milestones().items():
            checkpoint = consider(path)
            # Numbers rise with steps, so the search ends at the first file that has not been renamed.
            if checkpoint and checkpoint.get("run", {}).get("milestone", number) == number:
                break
        if self.rolling_save.exists():
            consider(self.rolling_save)
        return found


def open_checkpoint(path: Path) -> tuple[Path, Checkpoint, list[str]]:
    """A checkpoint file, or a run folder's newest; with warnings about any that were passed over."""
    if not path.exists():
        raise TrainerError(f"There is no run folder or checkpoint at {path.absolute()}.")
    if not path.is_dir():
        return path, read_checkpoint(path), []
    found = RunFolder(path).newest()
    if found.path is None or found.checkpoint is None:
        raise TrainerError(next(iter(found.damaged.values()), f"There is no checkpoint in {path.absolute()}."))
    return found.path, found.checkpoint, [f"{reason} Using {found.path.name}." for reason in found.damaged.values()]
