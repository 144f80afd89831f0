"""The checkpoint to use of a run: its newest, unless that has blown up or copies its training images."""

from pathlib import Path

from ddpm_trainer.storage.checkpoints import Checkpoint, despite_pruning, read_checkpoint
from ddpm_trainer.storage.copying import is_copying, last_before_copying, last_share
from ddpm_trainer.storage.divergence import LONGEST_SPIKE
from ddpm_trainer.storage.lucidrains import is_foreign
from ddpm_trainer.storage.run_folder import Loaded, RunFolder, open_checkpoint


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
