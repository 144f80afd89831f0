"""`ddpm-trainer sample`: a folder of pictures, shared out over the processes of a launch."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from ddpm_trainer.commands.sample_files import SampleFiles, as_png, sample_files
from ddpm_trainer.commands.sample_forms import paths_of, suffix_of, with_mask_column, write_sample
from ddpm_trainer.commands.sample_inputs import write_outputs
from ddpm_trainer.commands.sample_plan import is_tiled, plan
from ddpm_trainer.commands.sample_table import Row, add_to_table, class_folders, read_table
from ddpm_trainer.config.commands import (
    GuideOptions,
    OverwriteOptions,
    SampleOptions,
    TrainingDataOptions,
    WeightOptions,
)
from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.launch import DeviceOptions, LaunchOptions
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.images import to_grid, to_pixels, with_row_names
from ddpm_trainer.core.process import set_up_for_sampling
from ddpm_trainer.core.randomness import Purpose, root_key
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.lineage import Lineage, lineage_of
from ddpm_trainer.export.recurrence import save_noise
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.sampling import SampleRequest, sample_batch
from ddpm_trainer.models.tiled import sample_large
from ddpm_trainer.pretrained.pipelines import ready_to_sample
from ddpm_trainer.report.history import as_gif
from ddpm_trainer.storage.checkpoints import is_foreign, settings_of
from ddpm_trainer.storage.layout import warning_of_output_in_data
from ddpm_trainer.storage.standing import weights_id
from ddpm_trainer.weights.history import open_autoguidance
from ddpm_trainer.weights.load import LoadedModel
from ddpm_trainer.weights.posthoc_ema import open_chosen

_FRAME_MILLISECONDS = 80
_ENOUGH_FRAMES = 50
_GRID, _GIF, _NOISE = "grid.png", "denoising.gif", "noise.npz"

_MOST_TRIES = 50
_SEEDS = 2**63


def write_samples(flags: Layer, out: Path) -> None:
    """Write each sample's files, and any grid or animation of them."""
    options, overwrite = flags.section(SampleOptions), flags.section(OverwriteOptions).overwrite
    device = flags.section(DeviceOptions)
    distributed = Distributed(LaunchOptions().timeout, device_type=device.device)
    with set_up_for_sampling(distributed.device, options.threads):
        opened = open_chosen(options.run, flags.section(WeightOptions))
        if opened.checkpoint and (warning := warning_of_output_in_data(out, settings_of(opened.checkpoint))):
            distributed.warn(warning)
        model = ready_to_sample(opened.model, distributed.device, flags.section(ConditionRequest))
        request = plan(model, options, flags.section(SamplingOptions), flags.section(ConditionRequest))
        request = replace(request, autoguidance=open_autoguidance(opened, flags.section(GuideOptions)))
        request = replace(request, precision=device.precision(str(distributed.accelerator.mixed_precision)))
        if flags.section(ConditionRequest).input:
            write_outputs(model, request, options, flags.section(ConditionRequest), distributed, overwrite=overwrite)
            return
        lineage = None if options.copies else lineage_of(opened, flags.section(TrainingDataOptions))
        extras = compress((_GRID, _GIF, _NOISE), (options.grid, options.gif, options.save_noise))
        inputs = filter(None, (options.image, options.mask))
        folders = class_folders(model.spec.conditioning.classes)
        if folders:
            read_table(out)  # to refuse another's before the slow work
        in_turn = [folders[name] for name in request.conditions.names] if options.per_class else [""]
        suffix = suffix_of(model.spec.image, in_class_folder=bool(options.per_class))
        wanted = SampleFiles(out, range(request.count), overwrite, in_turn, suffix)
        of_samples = (each for path in wanted.paths() for each in paths_of(path, model.spec.image))
        outputs = chain(of_samples, (out / name for name in extras))
        with sample_files(wanted, list(folders.values()), outputs, inputs, distributed) as files:
            beside = _draw(opened._replace(model=model), request, options, files, lineage, distributed)
    written = ", ".join([files.describe(), *(path.name for path in beside)])
    distributed.say(f"Wrote {request.count} image(s) to {out}, drawn on {distributed.device.type}: {written}")
    if distributed.is_main and (doubt := files.doubt()):
        distributed.warn(doubt)


def _draw(
    opened: LoadedModel,
    request: SampleRequest,
    options: SampleOptions,
    files: SampleFiles,
    lineage: Lineage | None,
    distributed: Distributed,
) -> list[Path]:
    """Write the samples, and on the main process the files about them all. Return the paths of those.

    None of them is a copy of an image of any `lineage`.
    """
    model, origin, in_tiles, extras = opened.model, _origin_of(opened), is_tiled(opened.model, options), []
    if options.save_noise and distributed.is_main:
        extras.append(files.write_extra(_NOISE, partial(save_noise, model, request)))
    form = model.spec.image
    notes = {"seed": request.seed, "interpolate_to": request.interpolate_to, **origin}

    def save(index: int, pixels: np.ndarray, seed: int) -> None:
        own = {"label": request.name_of(index), "seed": seed, "index": index}
        write_sample(
            files.path_at(index),
            pixels,
            form,
            overwrite=files.overwrite,
            in_class_folder=bool(options.per_class),
            **notes | own,
        )

    def sample_and_save(indices: range) -> tuple[list[Tensor], list[int]]:
        """Return the frames that a grid or an animation needs, and the seed of each image."""
        if in_tiles:
            save(indices.start, _large_picture(model, request, indices.start, seamless=options.seamless), request.seed)
            return [], [request.seed]
        draw = partial(sample_batch, model, indices=indices, every_step=options.gif)
        if lineage:
            frames, seeds = draw_without_copies(
                draw, request, lambda pixels: lineage.are_copies(pixels[..., : form.shown_channels])
            )
        else:
            frames = draw(request)
            seeds = [request.seed] * len(frames[-1])
        for index, pixels, seed in zip(indices, to_pixels(frames[-1], form.bits or 8), seeds, strict=False):
            save(index, pixels, seed)
        return _thinned(frames) if options.grid or options.gif else [], seeds

    batches = replace(request, batch_size=1).batches() if in_tiles else request.batches()
    drawn = distributed.share_out("drawing", batches, sample_and_save)
    frames_of_batches, seeds = [frames for frames, _ in drawn], [seed for _, seeds in drawn for seed in seeds]
    if lineage:
        replaced, unsearched = len(seeds) - seeds.count(request.seed), lineage.bases.caveat
        distributed.say(f"{replaced} image(s) were copies of training images, and were replaced.{unsearched}")
    if not distributed.is_main:
        return extras
    if request.conditions.names:
        rows = _rows(request, files, seeds, origin)
        extras.append(add_to_table(files.folder, list(map(with_mask_column, rows)) if form.with_masks else rows))
    grids = [
        _to_grid(torch.cat(frames)[:, : form.shown_channels], request)
        for frames in zip(*frames_of_batches, strict=True)
    ]
    return extras + list(_write_grids(grids, options, files, notes))


def _write_grids(grids: list[Image.Image], options: SampleOptions, files: SampleFiles, notes: Row) -> Iterator[Path]:
    if options.grid:
        yield files.write_extra(_GRID, as_png(grids[-1], **notes))
    if options.gif:
        yield files.write_extra(_GIF, as_gif(grids, _FRAME_MILLISECONDS))


def _origin_of(opened: LoadedModel) -> dict[str, Any]:
    """Return what tells these weights from others. It has no folder's name, since samples get shared."""
    if not (checkpoint := opened.checkpoint) or is_foreign(checkpoint):
        return {"checkpoint": Path(opened.location).name}
    step = checkpoint["step"]
    return {"checkpoint": Path(opened.location).name, "step": step, "weights_id": weights_id(step, checkpoint["run"])}


def _rows(request: SampleRequest, files: SampleFiles, seeds: list[int], origin: Row) -> list[Row]:
    names = (path.relative_to(files.folder).as_posix() for path in files.paths())
    return [
        {"file_name": name, "label": request.name_of(index), "seed": seed, "index": index, **origin}
        for index, (name, seed) in enumerate(zip(names, seeds, strict=True))
    ]


def _large_picture(model: DiffusionModel, request: SampleRequest, index: int, *, seamless: bool) -> np.ndarray:
    """Return uint8 or uint16 [height, width, channels]."""
    bits = model.spec.image.bits or 8
    size = request.image_size or model.spec.image.image_size
    pixels = np.empty((*size, model.spec.image.shape[0]), f"uint{bits}")
    for (top, left, height, width), part in sample_large(model, request, index, size, seamless=seamless):
        pixels[top : top + height, left : left + width] = to_pixels(part / 2 + 0.5, bits)[0]
    return pixels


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
    grid = to_grid(in_rows, columns if has_fixed_rows else None)
    return with_row_names(grid, request.conditions.names[:rows] if rows > 1 else [])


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
