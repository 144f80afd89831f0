"""Which of a run's checkpoints to take: the newest good one, unless that has blown up or copies."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ddpm_trainer.config.section import FlatSettings
from ddpm_trainer.core.console import warn
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.checkpoints import (
    Checkpoint,
    DamagedCheckpoint,
    MissingCheckpoint,
    despite_pruning,
    is_foreign,
    read_checkpoint,
    settings_of,
)
from ddpm_trainer.storage.layout import RunFolder
from ddpm_trainer.storage.standing import (
    LONGEST_SPIKE,
    Divergence,
    is_copying,
    last_before_copying,
    last_share,
    read_divergence,
)


class Loaded(NamedTuple):
    """A checkpoint that has been read, and its file."""

    path: Path
    checkpoint: Checkpoint

    @property
    def step(self) -> int:
        return self.checkpoint["step"]

    @property
    def settings(self) -> FlatSettings:
        return settings_of(self.checkpoint).flat

    @property
    def run(self) -> dict[str, Any]:
        """The fields of `RunMetadata`. Like the settings, it is empty in another trainer's checkpoint."""
        return self.checkpoint.get("run", {})


@dataclass
class Search:
    """What a look for the newest checkpoint has found."""

    shapes_only: bool
    newest: Loaded | None = None
    damaged: dict[Path, str] = field(default_factory=dict)
    """The files that were passed over, with the reasons."""
    divergence: Divergence | None = None
    """If the last launch diverged. `newest` is then the last healthy checkpoint, if that is there."""

    @property
    def reasons(self) -> list[str]:
        """A sentence for each reason why `newest` may not be what the user expects."""
        diverged = [f"The run diverged at step {self.divergence.step}."] if self.divergence else []
        return [*self.damaged.values(), *diverged]

    def consider(self, path: Path) -> Checkpoint | None:
        """Read one more file, and return it unless it is damaged. At equal steps, the one considered first wins."""
        try:
            checkpoint = read_checkpoint(path, shapes_only=self.shapes_only)
        except DamagedCheckpoint as error:
            self.damaged[path] = str(error)
            return None
        if self.newest is None or checkpoint["step"] > self.newest.step:
            self.newest = Loaded(path, checkpoint)
        return checkpoint


def find_newest(folder: RunFolder, *, shapes_only: bool = False) -> Search:
    """Look for the good checkpoint with the highest step. At equal steps a milestone wins.

    After a divergence, look for the last healthy one first.
    """
    return despite_pruning(lambda: _search(folder, Search(shapes_only, divergence=read_divergence(folder.divergence))))


def _search(folder: RunFolder, search: Search) -> Search:
    if search.divergence and search.divergence.healthy:
        healthy = folder.path / search.divergence.healthy
        if healthy.exists() and search.consider(healthy):
            return search
    milestones = folder.milestones()
    for number, path in milestones.items():
        checkpoint = search.consider(path)
        # Numbers rise with steps, so the search ends at the first file that has not been renamed.
        if checkpoint and checkpoint.get("run", {}).get("milestone", number) == number:
            break
    if folder.rolling_save.exists():
        search.consider(folder.rolling_save)
    elif search.newest is None and folder.milestones() != milestones:
        raise MissingCheckpoint(f"A milestone took the place of {folder.rolling_save} while it was being looked for.")
    if folder.healthy_save.exists() and not (search.newest and search.newest.path == folder.rolling_save):
        search.consider(folder.healthy_save)
    return search


def open_checkpoint(path: Path) -> tuple[Loaded, list[str]]:
    """Return a checkpoint file or a run folder's newest, and a warning about each that was passed over."""
    if not path.exists():
        raise MissingCheckpoint(f"There is no run folder or checkpoint at {path.absolute()}.")
    if not path.is_dir():
        return Loaded(path, read_checkpoint(path)), []
    search = find_newest(RunFolder(path))
    if search.newest is None:
        raise TrainerError(next(iter(search.damaged.values()), f"There is no checkpoint in {path.absolute()}."))
    return search.newest, [f"{reason} Using {search.newest.path.name}." for reason in search.reasons]


def open_for_use(path: Path) -> Loaded:
    """Return a run folder's last good weights, or a checkpoint file as it is, and warn of each fault."""
    loaded, warnings = despite_pruning(lambda: _choose(path))
    for warning in warnings:
        warn(warning)
    return loaded


def _choose(path: Path) -> tuple[Loaded, list[str]]:
    loaded, warnings = open_checkpoint(path)
    if is_foreign(loaded.checkpoint):
        return loaded, warnings
    for find_fault in (_blow_up, _copying):
        if found := find_fault(loaded, RunFolder(loaded.path.parent)):
            fault, earlier = found
            if earlier and path.is_dir():
                passed_over, loaded = loaded.path, Loaded(earlier, read_checkpoint(earlier))
                fault += f" Using {earlier.name}, of step {loaded.step:,}; to use {passed_over}, name it."
            warnings.append(fault)
    return loaded, warnings


def _blow_up(loaded: Loaded, folder: RunFolder) -> tuple[str, Path | None] | None:
    """Return a sentence on the fault, and the last checkpoint from before it. `_copying` does likewise."""
    streak = loaded.checkpoint["health"]["high_streak"]
    if streak <= LONGEST_SPIKE:
        return None
    healthy = loaded.checkpoint.get("last_healthy")
    earlier = folder.path / healthy["name"] if healthy else None
    fault = f"The loss was unusually high or not finite in the {streak} steps before {loaded.path.name}."
    return fault, earlier if earlier and earlier.exists() else None


def _copying(loaded: Loaded, folder: RunFolder) -> tuple[str, Path | None] | None:
    record = loaded.run
    if not is_copying(record["copies"]):
        return None
    share = last_share(record["copies"])
    fault = f"By step {loaded.step:,}, {share:.0%} of the samples were copies of training images."
    return fault, last_before_copying(folder, record["copies"], record["guide"])
