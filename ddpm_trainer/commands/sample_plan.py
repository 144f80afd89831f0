"""From the flags of `sample` to a checked request for one model."""

from dataclasses import replace
from itertools import compress

from ddpm_trainer.config.commands import SampleOptions
from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.data import LARGEST_SIDE, ImageOptions
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.config.section import MOST_IMAGES, flag
from ddpm_trainer.core.console import warn
from ddpm_trainer.data.images.picture import read_mask_of_picture, read_picture
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.sampling import Original, SampleRequest, plan_samples
from ddpm_trainer.pretrained.families.base import PipelineBackbone


def is_tiled(model: DiffusionModel, options: SampleOptions) -> bool:
    """Return whether each picture is drawn in tiles. A diffusers model works at any size by itself."""
    return options.seamless or (bool(options.width or options.height) and not model.spec.is_pipeline)


def plan(
    model: DiffusionModel, options: SampleOptions, sampling: SamplingOptions, conditions: ConditionRequest
) -> SampleRequest:
    if model.spec.conditioning.text and not conditions.prompt:
        raise TrainerError("This model draws from text. Give --prompt.")
    if options.save_noise and (options.image or conditions.input):
        raise TrainerError("--save-noise cannot go with --image or --input.")
    if options.steps:
        sampling = sampling.but(sample_steps=options.steps)
    if options.mask and not conditions.input:
        sampling = sampling.for_inpainting(model.spec.sampling)
    if options.image and model.spec.conditioning.hidden_classes:
        # A given picture has no hidden class, so the guidance that was chosen for those does not apply.
        sampling = SamplingOptions(guidance=1.0, guidance_interval=(0.0, 1.0)).but(**sampling.given())
    request = plan_samples(model, options.count, options.seed, model.spec.sampling_with(sampling), conditions)
    if is_tiled(model, options):
        _check_tiling(model, options, request.sampling)
    image_size = _other_size(model, options)
    image = model.spec.image.but(image_size=image_size or model.spec.image.image_size)
    return replace(
        request,
        count=_count_of(request, options, in_tiles=is_tiled(model, options)),
        image_size=image_size,
        batch_size=options.batch_size or request.batch_size,
        original=_read_original(options, image),
        interpolate_to=options.interpolate_to,
        all_channels=True,
    )


def _count_of(request: SampleRequest, options: SampleOptions, *, in_tiles: bool) -> int:
    if not options.per_class:
        return 1 if in_tiles and "count" not in options.given_keys() else options.count
    names = request.conditions.names
    if not names:
        raise TrainerError("--per-class needs a model with classes. Train one with --class-conditional.")
    if len(set(names)) < len(names):
        raise TrainerError("With --per-class, name each --class once.")
    if options.per_class * len(names) > MOST_IMAGES:
        raise TrainerError(f"--per-class {options.per_class} of {len(names)} classes is over {MOST_IMAGES:,} images.")
    return options.per_class * len(names)


def _check_tiling(model: DiffusionModel, options: SampleOptions, sampling: SamplingOptions) -> None:
    if model.spec.conditioning.inputs:
        raise TrainerError("An output has the size of its --input, so leave out --width, --height and --seamless.")
    if not model.spec.image.crops:
        asked = "--seamless needs" if options.seamless else "--width and --height need"
        raise TrainerError(f"{asked} a model that was trained with --crops. This one draws whole pictures.")
    of_whole_batches = {"--no-copies": not options.copies, "--interpolate-to": options.interpolate_to is not None}
    of_whole_batches |= {flag(key): bool(getattr(options, key)) for key in ("image", "grid", "gif", "save_noise")}
    of_whole_batches["--palette"] = bool(sampling.palette)
    if refused := next(compress(of_whole_batches, of_whole_batches.values()), None):
        raise TrainerError(f"{refused} cannot go with --width, --height or --seamless.")


def _other_size(model: DiffusionModel, options: SampleOptions) -> tuple[int, int] | None:
    """Return the height and width, if either is given."""
    if not options.height and not options.width:
        return None
    height, width = model.spec.image.image_size
    size = (options.height or height, options.width or width)
    multiple = model.codec.stride if options.seamless else 1
    if isinstance(model.backbone, PipelineBackbone) and not options.seamless:
        multiple = model.backbone.family.size_multiple
        if max(size) > LARGEST_SIDE:
            raise TrainerError(f"A diffusers model takes a --width and a --height of up to {LARGEST_SIDE:,}.")
    if any(side % multiple for side in size):
        raise TrainerError(f"This model needs a --width and a --height that are multiples of {multiple}.")
    return size


def _read_original(options: SampleOptions, spec: ImageOptions) -> Original | None:
    if options.image is None:
        return None
    mask = read_mask_of_picture(options.mask, spec, warn) if options.mask else None
    return Original(2 * read_picture(options.image, spec) - 1, options.strength_or_default, mask)
