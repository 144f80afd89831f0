"""The earlier checkpoints of the run that a model came from."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ddpm_trainer.config.update import EmaSpec, UpdateOptions, resolve_ema
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.checkpoints import DamagedCheckpoint, read_checkpoint, settings_of
from ddpm_trainer.storage.run_folder import RunFolder
from ddpm_trainer.weights.load import LoadedModel


class Save(NamedTuple):
    """One checkpoint of a run, without its tensors."""

    path: Path
    milestone: int
    updates: int
    """The steps that were not skipped."""
    ema: EmaSpec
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
    for path in filter(Path.exists, (folder.guide, *folder.milestones().values(), own_path)):
        with suppress(DamagedCheckpoint):  # the others make up for it as well as they can
            checkpoint = last if path == own_path else read_checkpoint(path)
            if checkpoint.get("run", {}).get("id") == last["run"]["id"] and checkpoint["step"] <= last["step"]:
                updates = int(checkpoint["ema"]["step"])
                ema = resolve_ema(settings_of(checkpoint).section(UpdateOptions))
                saves[updates] = Save(path, checkpoint["run"]["milestone"], updates, ema)
    return [saves[updates] for updates in sorted(saves)]
