"""`ddpm-trainer sample`: a folder of pictures, shared out over the processes of a launch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from ddpm_trainer.commands.sample_files import SampleFiles, as_png, sample_files
from ddpm_trainer.commands.sample_inputs import write_outputs
from ddpm_trainer.config.commands import (
    GuideOptions,
    OverwriteOptions,
    SampleOptions,
    TrainingDataOptions,
    WeightOptions,
)
from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.data import ImageOptions
from ddpm_trainer.config.launch import DeviceOptions, LaunchOptions
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.images import to_grid, to_picture, to_pixels
from ddpm_trainer.core.process import set_up_for_sampling
from ddpm_trainer.core.randomness import Purpose, root_key
from ddpm_trainer.data.images.picture import read_picture
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.lineage import Lineage, lineage_of
from ddpm_trainer.export.recurrence import save_noise
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.sampling import Original, SampleRequest, plan_samples, sample_batch
from ddpm_trainer.pretrained.families.base import PipelineBackbone
from ddpm_trainer.pretrained.pipelines import ready_to_sample
from ddpm_trainer.report.history import as_gif
from ddpm_trainer.storage.checkpoints import settings_of
from ddpm_trainer.storage.layout import warning_of_output_in_data
from ddpm_trainer.weights.history import open_autoguidance
from ddpm_trainer.weights.posthoc_ema import open_chosen

_FRAME_MILLISECONDS = 80
_ENOUGH_FRAMES = 50
_GRID, _GIF, _NOISE = "grid.png", "denoising.gif", "noise.npz"

_MOST_TRIES = 50
_SEEDS = 2**63


def write_samples(flags: Layer, out: Path) -> None:
    """Write each sample as a PNG file, and any grid or animation of them."""
    options, overwrite = flags.section(SampleOptions), flags.section(OverwriteOptions).overwrite
    device = flags.section(DeviceOptions)
    distributed = Distributed(LaunchOptions().timeout, device_type=device.device)
    with set_up_for_sampling(distributed.device, options.threads):
        opened = open_chosen(options.run, flags.section(WeightOptions))
        if opened.checkpoint and (warning := warning_of_output_in_data(out, settings_of(opened.checkpoint))):
            distributed.warn(warning)
        model = ready_to_sample(opened.model, distributed.device, flags.section(ConditionRequest))
        request = _plan(model, options, flags.section(SamplingOptions), flags.section(ConditionRequest))
        request = replace(request, autoguidance=open_autoguidance(opened, flags.section(GuideOptions)))
        request = replace(request, precision=device.precision(str(distributed.accelerator.mixed_precision)))
        if flags.section(ConditionRequest).input:
            write_outputs(model, request, options, flags.section(ConditionRequest), distributed, overwrite=overwrite)
            return
        lineage = None if options.copies else lineage_of(opened, flags.section(TrainingDataOptions))
        extras = compress((_GRID, _GIF, _NOISE), (options.grid, options.gif, options.save_noise))
        inputs = filter(None, (options.image, options.mask))
        with sample_files(out, request.count, extras, inputs, distributed, overwrite=overwrite) as files:
            beside = _draw(model, request, options, files, lineage, distributed)
    written = ", ".join([files.describe(), *(path.name for path in beside)])
    distributed.say(f"Wrote {request.count} image(s) to {out}, drawn on {distributed.device.type}: {written}")
    if distributed.is_main and (doubt := files.doubt()):
        distributed.warn(doubt)


def _draw(
    model: DiffusionModel,
    request: SampleRequest,
    options: SampleOptions,
    files: SampleFiles,
    lineage: Lineage | None,
    distributed: Distributed,
) -> list[Path]:
    """Write the samples, and on the main process the files about them all. Return the paths of those.

    None of them is a copy of an image of any `lineage`.
    """
    extras = []
    if options.save_noise and distributed.is_main:
        extras.append(files.write_extra(_NOISE, partial(save_noise, model, request)))
    noted = partial(as_png, seed=request.seed, interpolate_to=request.interpolate_to)

    def sample_and_save(indices: range) -> tuple[list[Tensor], int]:
        """Return the frames that a grid or an animation needs, and how many of the images were drawn again."""
        draw = partial(sample_batch, model, indices=indices, every_step=options.gif)
        if lineage:
            frames, seeds = draw_without_copies(draw, request, lineage.are_copies)
        else:
            frames, seeds = draw(request), [request.seed] * len(indices)
        for index, image, seed in zip(indices, frames[-1], seeds, strict=False):
            files.write(place=index, save=noted(to_picture(image), seed=seed, index=index))
        return _thinned(frames) if options.grid or options.gif else [], len(seeds) - seeds.count(request.seed)

    frames_of_batches, replaced = zip(
        *distributed.share_out("drawing", request.batches(), sample_and_save), strict=True
    )
    if lineage:
        unsearched = lineage.bases.caveat
        distributed.say(f"{sum(replaced)} image(s) were copies of training images, and were replaced.{unsearched}")
    if distributed.is_main:
        grids = [_to_grid(torch.cat(batches), request) for batches in zip(*frames_of_batches, strict=True)]
        if options.grid:
            extras.append(files.write_extra(_GRID, noted(grids[-1])))
        if options.gif:
            extras.append(files.write_extra(_GIF, as_gif(grids, _FRAME_MILLISECONDS)))
    return extras


def _plan(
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
    request = plan_samples(model, options.count, options.seed, model.spec.sampling_with(sampling), conditions)
    image_size = _other_size(model, options)
    image = model.spec.image.but(image_size=image_size or model.spec.image.image_size)
    return replace(
        request,
        image_size=image_size,
        batch_size=options.batch_size or request.batch_size,
        original=_read_original(options, image),
        interpolate_to=options.interpolate_to,
    )


def _other_size(model: DiffusionModel, options: SampleOptions) -> tuple[int, int] | None:
    """Return the height and width, if either is given."""
    if not options.height and not options.width:
        return None
    if not isinstance(model.backbone, PipelineBackbone):
        raise TrainerError("--width and --height are for diffusers models. Ours sample at the size they trained at.")
    height, width = model.spec.image.image_size
    size = (options.height or height, options.width or width)
    if any(side % (multiple := model.backbone.family.size_multiple) for side in size):
        raise TrainerError(f"This model needs a --width and a --height that are multiples of {multiple}.")
    return size


def _read_original(options: SampleOptions, spec: ImageOptions) -> Original | None:
    if options.image is None:
        return None
    mask = None
    if options.mask:
        mask = read_picture(options.mask, spec.but(channels=1, background="#000000"))
        if not mask.any():
            raise TrainerError(f"{options.mask} has no white in it, so nothing would be painted.")
    return Original(2 * read_picture(options.image, spec) - 1, options.strength_or_default, mask)


def _thinned(frames: list[Tensor]) -> list[Tensor]:
    """Return evenly spaced frames, which end with the last."""
    stride = max(1, len(frames) // _ENOUGH_FRAMES)
    return frames[(len(frames) - 1) % stride :: stride]


def _to_grid(images: Tensor, request: SampleRequest) -> Image.Image:
    """Return a grid with a row for each condition. They take turns, so a row is every so-many-th image."""
    rows, columns = request.grid_shape
    blanks = images.new_zeros(rows * columns - len(images), *images.shape[1:])
    in_rows = rearrange(torch.cat([images, blanks]), "(across down) c h w -> (down across) c h w", down=rows)
    has_fixed_rows = rows > 1 or request.interpolate_to is not None
    return to_grid(in_rows, columns if has_fixed_rows else None)


def draw_without_copies(
    draw: Callable[[SampleRequest], list[Tensor]],
    request: SampleRequest,
    are_copies: Callable[[np.ndarray], np.ndarray],
) -> tuple[list[Tensor], list[int]]:
    """Return the frames of one batch, and the seed of each picture. `draw` gives the frames of a request.

    A copy gives way to the picture of its index under the next seed of a fixed series. So a picture still depends only
    on the seed and its index, and keeps its class or its prompt.
    """
    frames = draw(request)
    seeds = np.full(len(frames[-1]), request.seed)
    suspects = np.arange(len(seeds))
    for attempt in range(1, _MOST_TRIES + 1):
        suspects = suspects[are_copies(to_pixels(frames[-1])[suspects])]
        if not len(suspects):
            return frames, seeds.tolist()
        seeds[suspects] = seed = root_key(request.seed, Purpose.REDRAW, attempt) % _SEEDS
        places = torch.from_numpy(suspects)
        for frame, other in zip(frames, draw(replace(request, seed=seed)), strict=True):
            frame[places] = other[places]
    raise TrainerError(
        f"{_MOST_TRIES} tries at one picture gave only copies of training images. Sample from an earlier checkpoint."
    )
