"""`ddpm-trainer sample --input`: an output for each picture of a folder, shared out over the processes of a launch."""

from pathlib import Path
from typing import NamedTuple

from ddpm_trainer.config.commands import SampleOptions
from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.section import flag
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.files import make_folder
from ddpm_trainer.core.images import picture_of, save_png
from ddpm_trainer.data.entries import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, suffix_of
from ddpm_trainer.data.sources.listing import list_files
from ddpm_trainer.data.sources.names import match_key, stem_of
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.image_to_image import read_input, sample_from_input, working_scale
from ddpm_trainer.models.sampling import SampleRequest

_NOT_WITH_AN_INPUT = ("image", "strength", "interpolate_to", "grid", "gif", "width", "height")


class _Job(NamedTuple):
    """One input, and where its outputs go."""

    input: Path
    mask: Path | None
    outputs: list[Path]


def write_outputs(
    model: DiffusionModel,
    request: SampleRequest,
    options: SampleOptions,
    conditions: ConditionRequest,
    distributed: Distributed,
) -> None:
    """Write <stem>.png for each input, or for a --count above 1 <stem>-1.png and so on."""
    if stray := [key for key in _NOT_WITH_AN_INPUT if key in options.given_keys()]:
        raise TrainerError(f"{flag(stray[0])} cannot go with --input.")
    out = Path(str(options.out))
    jobs = _plan_jobs(
        Path(str(conditions.input)), options.mask, out, options.count if "count" in options.given_keys() else 1
    )

    def do(job: _Job) -> float | str:
        """Return the scale at which the model saw the input, or why it could not be read."""
        try:
            given = read_input(model.spec, job.input, job.mask)
        except TrainerError as error:
            return str(error)
        scale = working_scale(model.spec, given, conditions.input_scale)
        for index, path in enumerate(job.outputs):
            output = sample_from_input(model, request, given, index, scale)
            make_folder(path.parent)
            save_png(picture_of(output), path)
        return scale

    one_by_one = [range(place, place + 1) for place in range(len(jobs))]
    outcomes = distributed.share_out("drawing", one_by_one, lambda places: do(jobs[places.start]))
    if distributed.is_main:
        _tell(outcomes, len(jobs[0].outputs), out, conditions, distributed)


def _tell(
    outcomes: list[float | str], each: int, out: Path, conditions: ConditionRequest, distributed: Distributed
) -> None:
    faults = [outcome for outcome in outcomes if isinstance(outcome, str)]
    scales = [outcome for outcome in outcomes if not isinstance(outcome, str)]
    if not scales:
        raise TrainerError(faults[0])
    for fault in faults:
        distributed.warn(f"skipping: {fault}")
    if not conditions.input_scale and (others := [scale for scale in scales if scale != 1]):
        distributed.say(
            f"The model saw {len(others):,} input(s) resized as in training, such as by {others[0]:.3g}; "
            "--input-scale overrules."
        )
    distributed.say(f"Wrote {each * len(scales):,} image(s) to {out}, drawn on {distributed.device.type}")


def _plan_jobs(source: Path, mask: str | None, out: Path, count: int) -> list[_Job]:
    """Return a job for each input. Refuse outputs that would take the place of an input, or be taken for one."""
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
    read = {path.resolve() for path in (*inputs.values(), *masks.values())}
    if lost := [path for job in jobs for path in job.outputs if path.resolve() in read]:
        raise TrainerError(f"An output would overwrite {lost[0]}. Choose another --out.")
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
