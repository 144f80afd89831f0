"""`ddpm-trainer sample --input`: an output for each picture of a folder, shared out over the processes of a launch."""

from pathlib import Path
from typing import NamedTuple

from ddpm_trainer.commands.sample_files import as_png
from ddpm_trainer.config.commands import SampleOptions
from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.section import flag
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.images import picture_of
from ddpm_trainer.core.outputs import refuse_to_replace, write_output
from ddpm_trainer.data.entries import (
    IMAGE_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    MachineFault,
    explaining_machine_faults,
    suffix_of,
)
from ddpm_trainer.data.sources.listing import list_files
from ddpm_trainer.data.sources.names import match_key, stem_of
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.image_to_image import read_input, sample_from_input, working_scale
from ddpm_trainer.models.sampling import SampleRequest

_NOT_WITH_AN_INPUT = ("image", "strength", "interpolate_to", "grid", "gif", "width", "height")
_WIDE = 1.5  # times the model's aspect ratio


class _Job(NamedTuple):
    """One input, and where its outputs go."""

    input: Path
    mask: Path | None
    outputs: list[Path]


class _Outcome(NamedTuple):
    """What became of one input."""

    fault: str = ""
    """Why it could not be read."""
    scale: float = 1.0
    """At which the model saw it."""
    aspect_ratio: float = 1.0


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
    source, count = Path(str(conditions.input)), options.count if "count" in options.given_keys() else 1
    # On one process, since a slower one would find the first outputs of the others.
    jobs = distributed.on_main(lambda: _plan_jobs(source, options.mask, out, count, overwrite=overwrite))

    def do(job: _Job) -> _Outcome:
        try:
            given = read_input(model.spec, job.input, job.mask, conditions.input_half)
        except MachineFault:
            raise
        except TrainerError as error:
            return _Outcome(fault=str(error))
        scale = working_scale(model.spec, given, conditions.input_scale)
        for index, path in enumerate(job.outputs):
            pixels = sample_from_input(model, request, given, index, scale, drawn_size=conditions.drawn_size)
            write_output(path, as_png(picture_of(pixels), seed=request.seed, index=index), overwrite=overwrite)
        height, width, _ = given.pixels.shape
        return _Outcome(scale=scale, aspect_ratio=width / height)

    def do_at(places: range) -> _Outcome:
        with explaining_machine_faults(jobs[places.start].input):
            return do(jobs[places.start])

    one_by_one = [range(place, place + 1) for place in range(len(jobs))]
    outcomes = distributed.share_out("drawing", one_by_one, do_at)
    done = [outcome for outcome in outcomes if not outcome.fault]
    if not done:
        raise TrainerError(outcomes[0].fault)
    for fault in filter(None, (outcome.fault for outcome in outcomes)):
        distributed.warn(f"skipping: {fault}")
    _tell_of_guesses(done, model.spec, conditions, distributed)
    distributed.say(f"Wrote {len(jobs[0].outputs) * len(done):,} image(s) to {out}, drawn on {distributed.device.type}")


def _tell_of_guesses(
    done: list[_Outcome], model: ModelSpec, conditions: ConditionRequest, distributed: Distributed
) -> None:
    scales = [outcome.scale for outcome in done if outcome.scale != 1]
    if scales and not conditions.input_scale:
        back = "" if conditions.drawn_size else ", and --drawn-size keeps the outputs at that size"
        distributed.say(
            f"The model saw {len(scales):,} input(s) resized as in training, such as by {scales[0]:.3g}. "
            f"--input-scale overrules{back}."
        )
    height, width = model.image.image_size
    half = model.conditioning.inputs and model.conditioning.inputs.condition
    are_wide = all(outcome.aspect_ratio > _WIDE * width / height for outcome in done)
    if half in ("left", "right") and are_wide and not conditions.input_half:
        distributed.warn(f"Each file was taken whole. If they are side-by-side pairs, give --input-half {half}.")


def _plan_jobs(source: Path, mask: str | None, out: Path, count: int, *, overwrite: bool) -> list[_Job]:
    """Return a job for each input. Refuse outputs that would be taken for inputs, or replace a file unasked."""
    inputs = _pictures_by_stem(source, "--input")
    masks = _pictures_by_stem(Path(mask), "--mask") if mask else {}
    has_one_mask = bool(mask) and not Path(str(mask)).is_dir()
    if mask and not has_one_mask and (unmasked := [path for stem, path in inputs.items() if stem not in masks]):
        raise TrainerError(f"{mask} has no mask named like {unmasked[0]}. {len(unmasked):,} input(s) have none.")

    endings = [".png"] if count == 1 else [f"-{number}.png" for number in range(1, count + 1)]
    jobs = [
        _Job(path, Path(str(mask)) if has_one_mask else masks.get(stem), [out / (stem + end) for end in endings])
        for stem, path in inputs.items()
    ]
    outputs = (path for job in jobs for path in job.outputs)
    refuse_to_replace(outputs, overwrite=overwrite, inputs=(*inputs.values(), *masks.values()))
    if source.is_dir() and out.resolve().is_relative_to(source.resolve()):
        raise TrainerError(f"{out} is inside --input, where outputs would pass for inputs. Choose another --out.")
    return jobs


def _pictures_by_stem(source: Path, name_of_flag: str) -> dict[str, Path]:
    """Return a file, or a folder's pictures, by their paths below it without the suffix."""
    if not source.exists():
        raise TrainerError(f"{name_of_flag} {source.absolute()} does not exist.")
    files = list_files(str(source))
    if source.is_dir():
        files = (file for file in files if suffix_of(file.name) in IMAGE_SUFFIXES | UNSUPPORTED_SUFFIXES)
    pictures: dict[str, Path] = {}
    for file in files:
        first = pictures.setdefault(match_key(stem_of(file.name)), Path(file.path))
        if first != Path(file.path):
            raise TrainerError(f"{first} and {file.path} differ only in their suffix. Rename one, or move it away.")
    if not pictures:
        raise TrainerError(f"{name_of_flag} {source} holds no picture.")
    return pictures
