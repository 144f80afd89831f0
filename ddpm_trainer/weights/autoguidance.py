"""What a run's earlier checkpoints add to a later one: an average of any length, and a guide."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ddpm_trainer.config.section import Values
from ddpm_trainer.core.console import warn
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.sampling import SampleRequest
from ddpm_trainer.storage.checkpoints import DamagedCheckpoint, averages_of, load_weights, read_checkpoint
from ddpm_trainer.storage.run_folder import RunFolder
from ddpm_trainer.weights.load import Opened, open_model
from ddpm_trainer.weights.options import GuideFlags, WeightFlags
from ddpm_trainer.weights.posthoc_ema import fit_factors, log_decays

GUIDE_SHARE = 0.2
"""How far into a run its guide is taken."""

_ROUGH = 0.5


class _Save(NamedTuple):
    updates: int
    milestone: int
    path: Path
    settings: Values


def open_chosen(source: str, flags: WeightFlags) -> Opened:
    opened = open_model(source, flags.weights == "ema")
    if flags.ema_length:
        apply_ema_length(opened, flags.ema_length)
    return opened


def with_guide(drawing: SampleRequest, opened: Opened, flags: GuideFlags) -> SampleRequest:
    if flags.weight == 1:
        return drawing
    return replace(drawing, guide=open_guide(opened, flags.guide), autoguidance=flags.weight)


def apply_ema_length(opened: Opened, length: float) -> None:
    """Give the model the average of that length, as nearly as the checkpoints beside its own allow."""
    saves = [save for save in _history(opened, "--ema-length") if save.updates]
    if not saves:
        raise TrainerError(f"{opened.place} has had no update, so there is nothing to average.")
    counts = [save.updates for save in saves]
    decays = [
        log_decays(before, save.updates, save.settings["ema_power"], save.settings["ema_decay"])
        for before, save in zip([0, *counts], saves, strict=False)
    ]
    factors, error = fit_factors(counts, np.concatenate(decays), length)
    if error > _ROUGH:
        warn(f"{len(saves)} checkpoint(s) give only a rough average of length {length:g}. It needs more milestones.")

    mixed: dict[str, Tensor] = {}
    for save, (of_live, of_average) in zip(saves, factors.tolist(), strict=True):
        checkpoint = read_checkpoint(save.path)  # one at a time, which bounds the memory
        for name, average in averages_of(checkpoint["ema"]).items():
            mixed[name] = mixed.get(name, 0) + of_live * checkpoint["model"][name].float() + of_average * average
    load_weights(opened.model, checkpoint["model"] | mixed, opened.place)


def open_guide(opened: Opened, source: str | None) -> DiffusionModel:
    """A worse model to steer away from: a milestone by number, any model, or by default an early milestone."""
    if source is None or source.isdecimal():
        source = str(_own_guide(opened, int(source) if source else None))
    model, guide = opened.model, open_model(source).model

    def traits(each: DiffusionModel) -> Values:
        kind = {"size": list(each.noise_shape), "classes": list(each.classes), "use of prompts": each.takes_prompts}
        return kind | {"objective": each.settings["objective"]}

    for (what, ours), theirs in zip(traits(model).items(), traits(guide).values(), strict=True):
        if ours != theirs:
            raise TrainerError(f"The guide {source} differs from the model in its {what}: {theirs} against {ours}.")
    return guide.to(model.device).eval()


def _own_guide(opened: Opened, asked: int | None) -> Path:
    *earlier, last = _history(opened, "Autoguidance without a path for --guide")
    if candidates := [save for save in earlier if asked in (None, save.milestone)]:
        return min(candidates, key=lambda save: abs(save.updates - GUIDE_SHARE * last.updates)).path
    wanted = "earlier milestone" if asked is None else f"earlier milestone {asked}"
    raise TrainerError(f"Autoguidance needs a guide, and {opened.place} has no {wanted} beside it. Give a --guide.")


def _history(opened: Opened, purpose: str) -> list[_Save]:
    """The checkpoints of its run in its folder, in order, up to and with itself."""
    last, own = opened.checkpoint, Path(opened.place)
    if last is None:
        raise TrainerError(f"{purpose} needs a run's checkpoints, and {own} is not one.")
    folder, saves = RunFolder(own.parent), {}
    for path in (path for path in (folder.guide, *folder.milestones().values(), own) if path.exists()):
        with suppress(DamagedCheckpoint):  # the others make up for it as well as they can
            each = last if path == own else read_checkpoint(path)
            if each.get("run", {}).get("id") == last["run"]["id"] and each["step"] <= last["step"]:
                updates = int(each["ema"]["step"])
                saves[updates] = _Save(updates, each["run"]["milestone"], path, each["settings"])
    return [saves[updates] for updates in sorted(saves)]
