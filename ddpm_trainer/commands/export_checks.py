"""What `export` makes sure of: that the weights hold no training image, and that they seldom draw one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ddpm_trainer.config.commands import TrainingDataOptions, WeightOptions
from ddpm_trainer.config.export import ExportOptions
from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.core.console import say, warn
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.copies import is_watched, measure_copying
from ddpm_trainer.evaluation.lineage import Lineage, NoTrainingData, lineage_of
from ddpm_trainer.export.card import CopyNote
from ddpm_trainer.export.formats import refuse_what_cannot_go
from ddpm_trainer.jobs.first_guess import count_images_in_mixture
from ddpm_trainer.storage.layout import RunFolder
from ddpm_trainer.storage.standing import COPYING_SHARE, are_of, last_share, not_seen_to_copy, read_scores
from ddpm_trainer.weights.load import LoadedModel
from ddpm_trainer.weights.posthoc_ema import open_chosen

_FIRST_SAMPLES = 96  # a model that copies one time in 20 has no copy among them one time in 140


@dataclass(frozen=True)
class Checked:
    """Weights that may be exported, with the sampler that they will have."""

    opened: LoadedModel
    note: CopyNote
    new_samples: np.ndarray | None = None
    """Those of the check that are no copies, if it drew any: uint8 [n, height, width, channels]."""


def open_checked(flags: Layer) -> Checked:
    """Return the weights that the flags ask for, or of a run folder the last that do not copy. Refuse any others."""
    options = flags.section(ExportOptions)
    opened = _open(options.run, flags)
    refuse_what_cannot_go(opened.model, options.format)
    try:
        lineage = lineage_of(opened, flags.section(TrainingDataOptions)) if is_watched(opened.model.spec) else None
    except NoTrainingData as error:
        if flags.section(TrainingDataOptions).data:
            raise
        return _by_the_record(opened, flags, why_not=str(error))
    if lineage is None:
        return _by_the_record(opened, flags, why_not=None)

    held = _images_in_mixture(opened, lineage, options)
    if lineage.bases.lost and _share_with_bases(opened) is None:
        fault = "The model cannot be checked for copies of its base's images."
        _refuse_unless_allowed(options, fault, f"{lineage.bases.lost} Put it back.")
    latest = None
    for candidate in _candidates(opened, flags):
        checked = _measure(candidate, lineage, held)
        latest = latest or checked
        if not checked.note.is_copying:
            return checked
    assert latest is not None
    _refuse_unless_allowed(options, _copying(latest.note), _advice(opened, flags))
    return latest


def _open(source: str, flags: Layer) -> LoadedModel:
    opened = open_chosen(source, flags.section(WeightOptions))
    spec = opened.model.spec.but(**opened.model.spec.sampling_with(flags.section(SamplingOptions)).stored())
    return opened._replace(model=opened.model.with_spec(spec))


def _may_go_back(opened: LoadedModel, flags: Layer) -> bool:
    is_a_folder = Path(flags.section(ExportOptions).run).expanduser().is_dir()
    return is_a_folder and opened.checkpoint is not None and not flags.section(WeightOptions).best


def _candidates(opened: LoadedModel, flags: Layer) -> Iterator[LoadedModel]:
    """Yield the chosen weights and then, if the choice was left to us, the earlier ones that may not copy."""
    yield opened
    if opened.checkpoint and _may_go_back(opened, flags):
        record, path = opened.checkpoint["run"], Path(opened.location)
        earlier = not_seen_to_copy(RunFolder(path.parent), record["copies"], record["milestone"], record["guide"])
        yield from (_open(str(other), flags) for other in earlier.values() if other != path)


def _measure(opened: LoadedModel, lineage: Lineage, held: int | None) -> Checked:
    model = opened.model.to(Distributed(LaunchOptions().timeout).device)
    shares = opened.checkpoint["run"]["copies"].values() if opened.checkpoint else ()
    training = lineage.dataset.training
    say(f"Sampling from {opened.location}, to look for copies of training images.")
    found = measure_copying(model, training, lineage.are_copies, _FIRST_SAMPLES, is_suspected=any(shares))
    model.cpu()
    bases, counted = lineage.bases, f"{found.are_copies.sum()} of {len(found.samples)}"
    say(f"{opened.location}: {counted} samples are copies of training images.{bases.caveat}")
    if held == 0 and model.spec.mixture:
        model = model.with_spec(model.spec.but(mixture_screened=True))
    note = CopyNote(found.share, len(found.samples), searched_the_bases=bases.is_whole, in_mixture=held)
    if bases.lost and (recorded := _share_with_bases(opened) or 0) > found.share:
        # Which of these samples are the copies is unknown, so the card can show none.
        return Checked(opened._replace(model=model), replace(note, share=recorded, samples=None))
    return Checked(opened._replace(model=model), note, found.samples[~found.are_copies])


def _share_with_bases(opened: LoadedModel) -> float | None:
    """Return the last share that training found, if it had the images of all earlier runs. Those only fade later."""
    record = opened.checkpoint["run"] if opened.checkpoint else None
    return last_share(record["copies"]) if record and record["bases_searched"] else None


def _images_in_mixture(opened: LoadedModel, lineage: Lineage | None, options: ExportOptions) -> int | None:
    """Return how many images a mixture holds, or None if that is unknown. Refuse a run's unless it is 0."""
    mixture = opened.model.spec.mixture
    if mixture is None or mixture.mixture_screened:
        return 0
    if dataset := lineage and lineage.source_of_mixture:
        if held := count_images_in_mixture(opened.model, dataset):
            fault = f"The model's mixture holds {held} training image(s), which anyone could see in the export."
            _refuse_unless_allowed(options, fault, "Train again without --from: a new run's mixture holds none.")
        return held
    if opened.checkpoint:
        fault = "The model's mixture may hold some of the images that it was fitted to, and those cannot be had."
        _refuse_unless_allowed(options, fault, "The check needs the run and the data that the model began with.")
    return None


def _by_the_record(opened: LoadedModel, flags: Layer, why_not: str | None) -> Checked:
    """Judge weights by what training or `evaluate` has seen. `why_not` says why a check that is due cannot be made."""
    options = flags.section(ExportOptions)
    note = _recorded(opened, flags)
    if note.is_copying:
        _refuse_unless_allowed(options, _copying(note), "Name an earlier checkpoint, or train on more images.")
    elif note.share is None and why_not and opened.checkpoint:
        _refuse_unless_allowed(options, "The model cannot be checked for copies.", why_not)
    elif note.share is None:
        how = why_not or "`ddpm-trainer evaluate` does that."
        warn(f"This model has not been checked for copies of its training images, and its card says so. {how}")
    elif why_not:
        warn(f"{why_not} The card gives the share of copies that was found earlier.")
    return Checked(opened, replace(note, in_mixture=_images_in_mixture(opened, None, options)))


def _recorded(opened: LoadedModel, flags: Layer) -> CopyNote:
    """Return the higher of the shares that training and `evaluate` have found for these weights."""
    if opened.checkpoint is None:
        return CopyNote()
    step, record, files = opened.checkpoint["step"], opened.checkpoint["run"], RunFolder(Path(opened.location).parent)
    scores = read_scores(files)
    shares = [scores.get("copies"), scores.get("base_copies")] if are_of(scores, step, record) else []
    if Path(opened.location).name not in (files.rolling_save.name, files.healthy_save.name):
        shares.append(record["copies"].get(record["milestone"]))
    share = max((share for share in shares if share is not None), default=None)
    is_of_others = not flags.section(WeightOptions).is_tracked_ema or flags.section(SamplingOptions).given_keys()
    if is_of_others and (share or 0) < COPYING_SHARE:
        return CopyNote()
    return CopyNote(share, searched_the_bases=opened.model.spec.base is None)


def _copying(note: CopyNote) -> str:
    return f"{note.share:.0%} of this model's samples are copies of its training images."


def _advice(opened: LoadedModel, flags: Layer) -> str:
    if not _may_go_back(opened, flags):
        return "Name the run's folder, to get its last weights that do not copy."
    return "The run has no earlier weights that do not copy. Train on more images, or for less time."


def _refuse_unless_allowed(options: ExportOptions, fault: str, advice: str) -> None:
    if not options.allow_copies:
        raise TrainerError(f"{fault} {advice} To export it as it is, give --allow-copies.")
    warn(f"{fault} Its card says so.")
