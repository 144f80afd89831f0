"""The earlier checkpoints of the run that a model came from."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ddpm_trainer.config.update import UpdateOptions
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.checkpoints import (
    Checkpoint,
    DamagedCheckpoint,
    MissingCheckpoint,
    read_checkpoint,
    settings_of,
)
from ddpm_trainer.storage.run_folder import RunFolder
from ddpm_trainer.weights.load import LoadedModel


class Save(NamedTuple):
    """One checkpoint of a run, without its tensors."""

    path: Path
    milestone: int
    updates: int
    """The steps that were not skipped."""
    ema: UpdateOptions
    """As it was since the save before."""


def history_of(opened: LoadedModel, purpose: str) -> list[Save]:
    """Return the checkpoints of its run that are in its folder, in order, up to and with its own.

    `purpose` says what needs them, for the message if it has none.
    """
    last, own_path = opened.checkpoint, Path(opened.location)
    if last is None:
        raise TrainerError(f"{purpose} needs a run's checkpoints, and {own_path} is not one.")
    folder = RunFolder(own_path.parent)
    saves = {}
    # The guide comes last, since a live run may rename a milestone to it meanwhile.
    for path in (*folder.milestones().values(), folder.guide):
        if path == own_path:
            continue
        with suppress(DamagedCheckpoint, MissingCheckpoint):  # the others make up for it as well as they can
            checkpoint = read_checkpoint(path)
            if checkpoint.get("run", {}).get("id") == last["run"]["id"] and checkpoint["step"] <= last["step"]:
                save = _save_of(checkpoint, path)
                saves[save.updates] = save
    own = _save_of(last, own_path)  # from memory, since its file may be gone or be another by now
    saves[own.updates] = own
    return [saves[updates] for updates in sorted(saves)]


def read_again(save: Save) -> Checkpoint:
    """Return the checkpoint of a save, or raise `MissingCheckpoint` if a live run has removed or replaced it."""
    checkpoint = read_checkpoint(save.path)
    if _save_of(checkpoint, save.path) != save:
        raise MissingCheckpoint(f"{save.path} was replaced while it was being read.")
    return checkpoint


def _save_of(checkpoint: Checkpoint, path: Path) -> Save:
    ema = settings_of(checkpoint).section(UpdateOptions)
    return Save(path, checkpoint["run"]["milestone"], int(checkpoint["ema"]["step"]), ema)
