"""A run folder, and which of its checkpoints to take: the newest good one, unless that has blown up or copies."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.checkpoints import (
    Checkpoint,
    DamagedCheckpoint,
    MissingCheckpoint,
    despite_pruning,
    read_checkpoint,
)
from ddpm_trainer.storage.divergence import LONGEST_SPIKE, Divergence, read_divergence
from ddpm_trainer.storage.layout import RunFiles
from ddpm_trainer.storage.lucidrains import is_foreign
from ddpm_trainer.storage.migrate import read_any_config
from ddpm_trainer.storage.standing import is_copying, last_before_copying, last_share


class Loaded(NamedTuple):
    """A checkpoint that has been read, and its file."""

    path: Path
    checkpoint: Checkpoint


@dataclass
class Search:
    """What a look for the newest checkpoint has found."""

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
            checkpoint = read_checkpoint(path)
        except DamagedCheckpoint as error:
            self.damaged[path] = str(error)
            return None
        if self.newest is None or checkpoint["step"] > self.newest.checkpoint["step"]:
            self.newest = Loaded(path, checkpoint)
        return checkpoint


class RunFolder(RunFiles):
    """A run's files, and the search among its checkpoints."""

    def place_in_config(self, key: Literal["base", "base_config", "vae"]) -> str | None:
        """Return where the last launch saw a base model or an autoencoder, if config.toml says."""
        with suppress(TrainerError):
            if isinstance(place := read_any_config(self.config).get(key), str):
                return place
        return None

    def find_newest(self) -> Search:
        """Look for the good checkpoint with the highest step. At equal steps a milestone wins.

        After a divergence, look for the last healthy one first.
        """
        return despite_pruning(self._search)

    def _search(self) -> Search:
        search = Search(divergence=read_divergence(self.divergence))
        if search.divergence and search.divergence.healthy:
            healthy = self.path / search.divergence.healthy
            if healthy.exists() and search.consider(healthy):
                return search
        for number, path in self.milestones().items():
            checkpoint = search.consider(path)
            # Numbers rise with steps, so the search ends at the first file that has not been renamed.
            if checkpoint and checkpoint.get("run", {}).get("milestone", number) == number:
                break
        if self.rolling_save.exists():
            search.consider(self.rolling_save)
        if self.healthy_save.exists() and not (search.newest and search.newest.path == self.rolling_save):
            search.consider(self.healthy_save)
        return search


def open_checkpoint(path: Path) -> tuple[Loaded, list[str]]:
    """Return a checkpoint file or a run folder's newest, and a warning about each that was passed over."""
    if not path.exists():
        raise MissingCheckpoint(f"There is no run folder or checkpoint at {path.absolute()}.")
    if not path.is_dir():
        return Loaded(path, read_checkpoint(path)), []
    search = RunFolder(path).find_newest()
    if search.newest is None:
        raise TrainerError(next(iter(search.damaged.values()), f"There is no checkpoint in {path.absolute()}."))
    return search.newest, [f"{reason} Using {search.newest.path.name}." for reason in search.reasons]


def open_for_use(path: Path) -> tuple[Loaded, list[str]]:
    """Return a run folder's last good weights, or a checkpoint file as it is, with a warning about each fault."""
    return despite_pruning(lambda: _choose(path))


def _choose(path: Path) -> tuple[Loaded, list[str]]:
    loaded, warnings = open_checkpoint(path)
    if is_foreign(loaded.checkpoint):
        return loaded, warnings
    for find_fault in (_blow_up, _copying):
        if found := find_fault(loaded, RunFolder(loaded.path.parent)):
            fault, earlier = found
            if earlier and path.is_dir():
                passed_over, loaded = loaded.path, Loaded(earlier, read_checkpoint(earlier))
                fault += f" Using {earlier.name}, of step {_step(loaded.checkpoint)}; to use {passed_over}, name it."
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
    record = loaded.checkpoint["run"]
    if not is_copying(record["copies"]):
        return None
    share = last_share(record["copies"])
    fault = f"By step {_step(loaded.checkpoint)}, {share:.0%} of the samples were copies of training images."
    return fault, last_before_copying(folder, record["copies"], record["guide"])


def _step(checkpoint: Checkpoint) -> str:
    return f"{checkpoint['step']:,}"
