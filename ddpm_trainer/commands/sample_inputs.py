"""`ddpm-trainer sample --input`: an output for each picture of a folder, shared out over the processes of a launch."""

import glob
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ddpm_trainer.commands.sample_forms import paths_of, write_sample
from ddpm_trainer.config.commands import SampleOptions
from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.data import ImageOptions
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.section import flag
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.outputs import refuse_to_replace
from ddpm_trainer.data.entries import (
    IMAGE_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    MachineFault,
    explaining_machine_faults,
    suffix_of,
)
from ddpm_trainer.data.sources.companions import find_companions, is_named_like_a_mask
from ddpm_trainer.data.sources.listing import list_files
from ddpm_trainer.data.sources.names import match_key, stem_of
from ddpm_trainer.data.sources.partners import SAME_PATH, match, one_each
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.image_to_image import Input, has_too_large_a_hole, read_input, sample_from_input, working_scale
from ddpm_trainer.models.sampling import SampleRequest

_NOT_WITH_AN_INPUT = ("image", "strength", "interpolate_to", "grid", "gif", "width", "height")
_WIDE = 1.5  # times the model's aspect ratio


class _Job(NamedTuple):
    """One input, and where its outputs go."""

    inputs: list[Path]
    """One of each kind that the model takes."""
    mask: Path | None
    outputs: list[Path]


class _Outcome(NamedTuple):
    """What became of one input."""

    fault: str = ""
    """Why it could not be read."""
    scale: float = 1.0
    """At which the model saw it."""
    aspect_ratio: float = 1.0
    doubts: tuple[str, ...] = ()


def write_outputs(
    model: DiffusionModel,
    request: SampleRequest,
    options: SampleOptions,
    conditions: ConditionRequest,
    distributed: Distributed,
    *,
    overwrite: bool,
) -> None:
    """Write <stem>.png for each input, or for a --count above 1 <stem>-1.png and so on."""
    if stray := [key for key in _NOT_WITH_AN_INPUT if key in options.given_keys()]:
        raise TrainerError(f"{flag(stray[0])} cannot go with --input.")
    out = Path(str(options.out))
    form, count = model.spec.image, options.count if "count" in options.given_keys() else 1

    def plan() -> list[_Job]:
        jobs = _plan_jobs(conditions, options.mask, out, count, distributed.say)
        _refuse_places(jobs, form, Path(str(conditions.input)), out, overwrite=overwrite)
        return jobs

    jobs = distributed.on_main(plan)  # on one process, since a slower one would find the first outputs of the others

    def do(job: _Job) -> _Outcome:
        try:
            given = read_input(model.spec, job.inputs, job.mask, conditions.input_half)
        except MachineFault:
            raise
        except TrainerError as error:
            return _Outcome(fault=str(error))
        scale = working_scale(model.spec, given, conditions.input_scale)
        for index, path in enumerate(job.outputs):
            pixels = sample_from_input(model, request, given, index, scale, drawn_size=conditions.drawn_size)
            write_sample(path, pixels, form, overwrite=overwrite, seed=request.seed, index=index)
        height, width, _ = given.pixels.shape
        return _Outcome(scale=scale, aspect_ratio=width / height, doubts=tuple(_doubts(model.spec, job, given, scale)))

    def do_at(places: range) -> _Outcome:
        with explaining_machine_faults(jobs[places.start].inputs[0]):
            return do(jobs[places.start])

    one_by_one = [range(place, place + 1) for place in range(len(jobs))]
    outcomes = distributed.share_out("drawing", one_by_one, do_at)
    done = [outcome for outcome in outcomes if not outcome.fault]
    if not done:
        raise TrainerError(outcomes[0].fault)
    skipped = [f"skipping: {outcome.fault}" for outcome in outcomes if outcome.fault]
    for warning in dict.fromkeys([*skipped, *(doubt for outcome in done for doubt in outcome.doubts)]):
        distributed.warn(warning)
    _tell_of_guesses(done, model.spec, conditions, distributed)
    distributed.say(f"Wrote {len(jobs[0].outputs) * len(done):,} image(s) to {out}, drawn on {distributed.device.type}")


def _doubts(model: ModelSpec, job: _Job, given: Input, scale: float) -> Iterator[str]:
    if given.doubt:
        yield given.doubt
    if has_too_large_a_hole(model, given, scale):
        yield f"The hole in {job.inputs[0]} is larger than all that the model sees at once. Lower --input-scale."


def _tell_of_guesses(
    done: list[_Outcome], model: ModelSpec, conditions: ConditionRequest, distributed: Distributed
) -> None:
    inputs = model.conditioning.inputs
    assert inputs is not None
    scales = [outcome.scale for outcome in done if outcome.scale != inputs.condition_growth]
    if scales and not conditions.input_scale:
        back = "" if conditions.drawn_size else ", and --drawn-size keeps the outputs at that size"
        distributed.say(
            f"The model saw {len(scales):,} input(s) resized as in training, such as by {scales[0]:.3g}. "
            f"--input-scale overrules{back}."
        )
    height, width = model.image.image_size
    half = inputs.condition
    are_wide = all(outcome.aspect_ratio > _WIDE * width / height for outcome in done)
    if half in ("left", "right") and are_wide and not conditions.input_half:
        distributed.warn(f"Each file was taken whole. If they are side-by-side pairs, give --input-half {half}.")


def _plan_jobs(
    conditions: ConditionRequest, mask: str | None, out: Path, count: int, say: Callable[[str], None]
) -> list[_Job]:
    """Return a job for each input. Masks may lie among the inputs, and are then no inputs themselves."""
    inputs = _pictures_in(str(conditions.input), "--input")
    masks = _pictures_in(mask, "--mask") if mask else {}
    if mask and not Path(mask).is_file():
        inputs, masks = _apart(inputs, masks)

    def partners(source: str, pictures: dict[str, Path], role: str) -> list[Path]:
        if Path(source).is_file():
            return [Path(source)] * len(inputs)
        matching = match(list(inputs), list(pictures))
        chosen, faults = one_each(matching, list(inputs), list(pictures), role)
        if None in chosen:
            raise TrainerError(f"In {source}, {faults[0]}. {chosen.count(None):,} input(s) lack one.")
        if matching.rule != SAME_PATH:
            say(f"Each input is paired with its {role} by their names: {matching.rule}.")
        paths = list(pictures.values())
        return [paths[place] for place in chosen if place is not None]

    more = [partners(each, _pictures_in(each, "--more-input"), "partner") for each in conditions.more_input or ()]
    its_masks = partners(mask, masks, "mask") if mask else [None] * len(inputs)
    endings = [".png"] if count == 1 else [f"-{number}.png" for number in range(1, count + 1)]
    return [
        _Job([path, *others], its_mask, [out / (match_key(stem_of(name)) + end) for end in endings])
        for (name, path), its_mask, *others in zip(inputs.items(), its_masks, *more, strict=True)
    ]


def _refuse_places(jobs: list[_Job], form: ImageOptions, source: Path, out: Path, *, overwrite: bool) -> None:
    """Refuse outputs that would be taken for inputs, or replace a file unasked."""
    outputs = (each for job in jobs for path in job.outputs for each in paths_of(path, form))
    read = (path for job in jobs for path in (*job.inputs, job.mask) if path)
    refuse_to_replace(outputs, overwrite=overwrite, inputs=read)
    if source.is_dir() and out.resolve().is_relative_to(source.resolve()):
        raise TrainerError(f"{out} is inside --input, where outputs would pass for inputs. Choose another --out.")


def _apart(inputs: dict[str, Path], masks: dict[str, Path]) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return the two without a file in both. Such a file is of the smaller lot, or in one lot is as its name says."""
    of_inputs, of_masks = ({path.resolve() for path in each.values()} for each in (inputs, masks))
    if of_inputs == of_masks:
        of_masks = {masks[name].resolve() for name in find_companions(masks) if is_named_like_a_mask(name)}
        if not of_masks:
            raise TrainerError("--mask is the folder of --input, and none of its files is named like 1_mask.png.")
    elif len(of_inputs) < len(of_masks):
        of_masks -= of_inputs
    return (
        {name: path for name, path in inputs.items() if path.resolve() not in of_masks},
        {name: path for name, path in masks.items() if path.resolve() in of_masks},
    )


def _pictures_in(source: str, name_of_flag: str) -> dict[str, Path]:
    """Return a file, or the pictures of a folder or of a pattern, by their paths below it."""
    if not Path(source).exists() and not glob.has_magic(source):
        raise TrainerError(f"{name_of_flag} {Path(source).absolute()} does not exist.")
    files = list(list_files(source))
    if not Path(source).is_file():
        pictures = [file for file in files if suffix_of(file.name) in IMAGE_SUFFIXES | UNSUPPORTED_SUFFIXES]
        files = pictures or [file for file in files if suffix_of(file.name) == ".npy"]
    by_stem: dict[str, str] = {}
    for file in files:
        if (first := by_stem.setdefault(match_key(stem_of(file.name)), file.path)) != file.path:
            raise TrainerError(f"{first} and {file.path} differ only in their suffix. Rename one, or move it away.")
    if not files:
        raise TrainerError(f"{name_of_flag} {source} holds no picture.")
    return {file.name: Path(file.path) for file in files}
