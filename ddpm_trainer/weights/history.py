"""The earlier checkpoints of a model's run, and the one that guides it (Karras et al., 2024, arXiv 2406.02507)."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ddpm_trainer.config.commands import GuideOptions
from ddpm_trainer.config.update import UpdateOptions
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.sampling import Autoguidance
from ddpm_trainer.pretrained.pipelines import ready_to_sample
from ddpm_trainer.storage.checkpoints import (
    Checkpoint,
    DamagedCheckpoint,
    MissingCheckpoint,
    despite_pruning,
    read_checkpoint,
    settings_of,
)
from ddpm_trainer.storage.layout import RunFolder
from ddpm_trainer.weights.load import LoadedModel, open_model
from ddpm_trainer.weights.places import Whereabouts

GUIDE_SHARE = 0.2
"""How far into a run its own guide is taken."""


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


def open_autoguidance(opened: LoadedModel, options: GuideOptions) -> Autoguidance | None:
    """Return the autoguidance that the options ask for, if any."""
    return None if options.weight == 1 else Autoguidance(open_guide(opened, options.guide), options.weight)


def open_guide(opened: LoadedModel, source: str | None) -> DiffusionModel:
    """Return a guide on the model's device: a milestone by number, any model, or by default an early milestone."""
    if source is None or source.isdecimal():
        milestone = int(source) if source else None
        return despite_pruning(lambda: open_guide(opened, str(_own_guide(opened, milestone).absolute())))
    guide = open_model(source, where=Whereabouts.as_in(opened.model.spec), networks=opened.networks).model
    of_guide = _traits(guide)
    for trait, of_model in _traits(opened.model).items():
        if of_guide[trait] != of_model:
            raise TrainerError(
                f"The guide {source} differs from the model in its {trait}: {of_guide[trait]} against {of_model}."
            )
    return ready_to_sample(guide, opened.model.device)


def _traits(model: DiffusionModel) -> dict[str, object]:
    """Return what a guide must share with its model."""
    return {
        "size": list(model.noise_shape),
        "classes": list(model.spec.conditioning.classes),
        "conditions": model.spec.conditioning.kinds,
        "objective": model.spec.objective.objective,
    }


def _own_guide(opened: LoadedModel, milestone: int | None) -> Path:
    *earlier, last = history_of(opened, "Autoguidance without a path for --guide")
    if candidates := [save for save in earlier if milestone in (None, save.milestone)]:
        return min(candidates, key=lambda save: abs(save.updates - GUIDE_SHARE * last.updates)).path
    wanted = "earlier milestone" if milestone is None else f"earlier milestone {milestone}"
    raise TrainerError(f"Autoguidance needs a guide, and {opened.location} has no {wanted} beside it. Give a --guide.")
