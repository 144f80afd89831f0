"""What a run's earlier checkpoints add to a later one: an average of any length, and a guide."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from ddpm_trainer.checkpoints import Checkpoint, DamagedCheckpoint, averages_of, load_weights, read_checkpoint
from ddpm_trainer.console import warn
from ddpm_trainer.drawing import Drawing
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.loading import Opened, open_model
from ddpm_trainer.model import DiffusionModel
from ddpm_trainer.run_folder import RunFolder
from ddpm_trainer.training.profiles import log_decays, mixture
from ddpm_trainer.weight_flags import GuideFlags, WeightFlags

_ROUGH = 0.5


def open_chosen(source: str, flags: WeightFlags) -> Opened:
    opened = open_model(source, flags.weights == "ema")
    if flags.ema_length:
        apply_ema_length(opened, flags.ema_length)
    return opened


def with_guide(drawing: Drawing, opened: Opened, flags: GuideFlags) -> Drawing:
    if flags.weight == 1:
        return drawing
    return replace(drawing, guide=open_guide(opened, flags.guide), autoguidance=flags.weight)


def apply_ema_length(opened: Opened, length: float) -> None:
    """Give the model the average of that length, as nearly as the checkpoints beside its own allow."""
    folder, last = _run_of(opened, "--ema-length")
    saves: dict[int, tuple[Path, dict]] = {}  # by their count of updates
    for path in (*folder.milestones().values(), Path(opened.place)):
        try:
            checkpoint = read_checkpoint(path)
        except DamagedCheckpoint:
            continue  # the others make up for it as well as they can
        if _of_one_run(checkpoint, last) and checkpoint["step"] <= last["step"]:
            saves[int(checkpoint["ema"]["step"])] = path, checkpoint["settings"]
    counts = sorted(saves.keys() - {0})
    if not counts:
        raise TrainerError(f"{opened.place} has had no update, so there is nothing to average.")
    decays = [
        log_decays(before, count, saves[count][1]["ema_power"], saves[count][1]["ema_decay"])
        for before, count in zip([0, *counts], counts, strict=False)
    ]
    factors, error = mixture(counts, np.concatenate(decays), length)
    if error > _ROUGH:
        warn(f"{len(counts)} checkpoint(s) give only a rough average of length {length:g}. It needs more milestones.")

    mixed: dict[str, Tensor] = {}
    for count, (of_live, of_average) in zip(counts, factors.tolist(), strict=True):
        checkpoint = read_checkpoint(saves[count][0])  # one at a time, which bounds the memory
        for name, average in averages_of(checkpoint["ema"]).items():
            mixed[name] = mixed.get(name, 0) + of_live * checkpoint["model"][name].float() + of_average * average
    load_weights(opened.model, last["model"] | mixed, opened.place)


def open_guide(opened: Opened, source: str | None) -> DiffusionModel:
    """A worse model to steer away from: a milestone by number, any model, or by default the run's early milestone."""
    if source is None or source.isdecimal():
        source = str(_own_guide(opened, int(source) if source else None))
    model, guide = opened.model, open_model(source).model
    for name, what in (("noise_shape", "size"), ("classes", "classes"), ("takes_prompts", "prompts")):
        ours, theirs = (np.array(getattr(each, name)).tolist() for each in (model, guide))
        if ours != theirs:
            raise TrainerError(f"The guide {source} differs from the model in its {what}: {theirs} against {ours}.")
    return guide.to(model.device).eval()


def _own_guide(opened: Opened, asked: int | None) -> Path:
    folder, last = _run_of(opened, "Autoguidance without a path for --guide")
    number = last["run"]["guide"] if asked is None else asked
    for path in (path for path in (folder.milestone(number), folder.guide) if path.exists()):
        early = read_checkpoint(path)
        if _of_one_run(early, last) and early["run"]["milestone"] == number and early["step"] < last["step"]:
            return path
    wanted = "no earlier milestone" if asked is None else f"no milestone {asked} from before it"
    raise TrainerError(f"Autoguidance needs a guide, and {opened.place} has {wanted} beside it. Give another --guide.")


def _of_one_run(other: Checkpoint, last: Checkpoint) -> bool:
    return other.get("run", {}).get("id") == last["run"]["id"]


def _run_of(opened: Opened, purpose: str) -> tuple[RunFolder, Checkpoint]:
    if opened.checkpoint is None:
        raise TrainerError(f"{purpose} needs a run's checkpoints, and {opened.place} is not one.")
    return RunFolder(Path(opened.place).parent), opened.checkpoint
