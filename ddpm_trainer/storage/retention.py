"""Which milestone is the best, which ones `--keep` removes, and which outlive it."""

import math
from dataclasses import dataclass
from pathlib import Path

from ddpm_trainer.config.launch import OutputOptions
from ddpm_trainer.core.files import remove, replace
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.checkpoints import RunMetadata
from ddpm_trainer.storage.layout import RunFolder
from ddpm_trainer.storage.metrics_log import Row
from ddpm_trainer.storage.resume import ResumePoint
from ddpm_trainer.storage.run_folder import find_newest
from ddpm_trainer.storage.standing import (
    CRITIC_ALLOWANCE,
    LOWEST_LOSS,
    RANKED_MEASURES,
    find_best,
    has_critic,
    worth_keeping,
)


@dataclass(frozen=True)
class Saved:
    """A checkpoint in the run folder, as another's `last_healthy` entry names it."""

    name: str
    step: int
    milestone: int
    """The number of the latest milestone up to it."""
    is_proven: bool = False
    """Whether a step from it has had a usual loss."""


def note_best(metadata: RunMetadata, row: Row, milestone: int) -> None:
    """Remember this milestone for each measure in which its row is the lowest so far.

    With a critic, a held-out loss that is nearly the lowest is enough, since later milestones are sharper.
    """
    for key in RANKED_MEASURES:
        if (value := row.get(key)) is None:
            continue
        best = metadata.best.get(key, [math.inf])
        if key == "val/loss" and has_critic(row):
            lowest = min(metadata.best.get(LOWEST_LOSS, best), [value, milestone])
            metadata.best[LOWEST_LOSS] = lowest
            is_best = value <= CRITIC_ALLOWANCE * lowest[0]
        else:
            is_best = value < best[0]
        if is_best:
            metadata.best[key] = [value, milestone]


def best_milestone(run: Path) -> Path:
    """Return the file of a run folder's best milestone."""
    folder = RunFolder(run)
    if not run.is_dir() or (newest := find_newest(folder).newest) is None:
        raise TrainerError(f"--best chooses among the checkpoints of a run folder, and {run} is not one.")
    best = find_best(folder, newest.run.get("best", {}), newest.run.get("guide"))
    if best is None:
        raise TrainerError(f"--best needs a milestone with a held-out loss, and {run} has none. See --held-out.")
    if best.checkpoint is None:
        gone = folder.milestone(best.milestone)
        raise TrainerError(f"The best milestone, {gone}, has been removed. --keep-best spares it from --keep.")
    return best.checkpoint


def last_healthy_before(resume: ResumePoint, folder: RunFolder) -> Saved | None:
    """Return what was the last healthy checkpoint when the resumed one was saved, if it is still in the folder."""
    if resume.last_healthy:
        saved = Saved(**resume.last_healthy)
        is_there = saved.name != resume.path.name and (folder.path / saved.name).exists()
        return saved if is_there else None
    return None


def prune(
    folder: RunFolder, metadata: RunMetadata, output: OutputOptions, healthy: Saved | None, *, in_trouble: bool
) -> None:
    """Remove the run's own milestones but the last --keep, the last healthy one, and the last that does not copy.

    While the loss is `in_trouble`, the milestones since the healthy one count apart, and displace no healthy one.
    """
    assert output.keep
    last_healthy_number = healthy.milestone if healthy else 0
    spared = {folder.path / healthy.name} if healthy else set()
    if in_trouble:
        spared |= {
            path for number, path in folder.milestones().items() if 0 <= last_healthy_number - number < output.keep
        }
    if output.keep_best and (best := find_best(folder, metadata.best, metadata.guide)):
        spared.add(folder.milestone(best.milestone))
    spared |= set(map(folder.milestone, worth_keeping(metadata.copies)))

    for number, path in folder.milestones().items():
        is_old = metadata.first_own_milestone <= number <= metadata.milestone - output.keep
        if not is_old or path in spared:
            continue
        if number != metadata.guide:
            remove(path)
        elif number <= last_healthy_number:  # a later one must not replace a healthy guide
            replace(path, folder.guide)
