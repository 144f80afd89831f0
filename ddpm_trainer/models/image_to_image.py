"""Sampling from an image-to-image model, for an input of any size and shape."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from ddpm_trainer.config.inputs import WHITE, InputOptions, Task
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.core.images import from_bytes, picture_of, to_bytes
from ddpm_trainer.data.images.decode import MOST_PIXELS
from ddpm_trainer.data.images.picture import Picture, name_of, read_whole, stretched
from ddpm_trainer.data.images.resize import resampling_for
from ddpm_trainer.diffusion.tiling import Window, blocks
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.conditioning import keeping_the_input, of_inputs
from ddpm_trainer.models.sampling import Model, SampleRequest
from ddpm_trainer.models.tiled import BLOCK_SIDE, crops, sample_block

_ROWS_AT_ONCE = 256
_SAME_SHAPE_WITHIN = 0.02  # of the aspect ratio


class Input(NamedTuple):
    """One input, as uint8 [height, width, channels]."""

    pixels: np.ndarray
    holes: np.ndarray | None
    """For inpainting, one channel: 255 where a pixel is to be painted, and 0 where it stays."""
    is_cut_out: bool = False
    """Whether the holes are transparency, beneath which the colours mean nothing."""


def read_input(model: ModelSpec, picture: Picture, mask: Picture | None = None, half: str | None = None) -> Input:
    """Return an input, read as training read them. An inpainting model's holes are the mask's, or else clear pixels."""
    spec = _inputs_of(model)
    if mask is not None and spec.task is not Task.INPAINT:
        raise TrainerError("Only a model trained with --condition mask takes a mask with its input.")
    pixels = read_whole(picture, spec.condition_channels, model.image.background, spec.condition_ranges, half)
    if pixels[..., 0].size * spec.factor**2 > MOST_PIXELS:
        raise TrainerError(f"{name_of(picture)} would give a picture over the limit of {MOST_PIXELS:,} pixels.")
    if spec.task is not Task.INPAINT:
        return Input(pixels, None)

    if mask is not None:
        return Input(pixels, _read_holes(mask, pixels.shape[:2]))

    with_alpha = read_whole(picture, 4, model.image.background, spec.condition_ranges, half)
    holes = WHITE - with_alpha[..., 3:]
    if not holes.any():
        raise TrainerError(f"{name_of(picture)} has no transparent part to paint. Give --mask, in white on black.")
    # A soft edge keeps its own colour, with none of the background's.
    return Input(
        with_alpha[..., : spec.condition_channels] if spec.condition_channels != 1 else _grey(with_alpha),
        holes,
        is_cut_out=True,
    )


def _grey(pixels: np.ndarray) -> np.ndarray:
    return np.atleast_3d(np.array(picture_of(pixels).convert("L")))


def _read_holes(mask: Picture, size: tuple[int, ...]) -> np.ndarray:
    """Return a mask at the input's size. Its brightest value is white, and what JPEG leaves of black is black."""
    holes = read_whole(mask, 1, "#000000", {})
    if not holes.any():
        raise TrainerError(f"{name_of(mask)} has no white in it, so nothing would be painted.")
    if abs(holes.shape[0] * size[1] / (holes.shape[1] * size[0]) - 1) > _SAME_SHAPE_WITHIN:
        raise TrainerError(
            f"{name_of(mask)} is {holes.shape[1]}x{holes.shape[0]}, which is not the shape of its input, "
            f"{size[1]}x{size[0]}."
        )
    return _resized(np.where(holes > holes.max() // 2, WHITE, 0).astype(np.uint8), size, "nearest")


def working_scale(model: ModelSpec, given: Input, asked: float | None) -> float:
    """Return the size at which the model is shown the input, as a factor of the output's.

    That is the size at which training showed it things, but no input is shrunk to less than one tile.
    """
    spec = _inputs_of(model)
    if asked or spec.task is Task.UPSCALE:
        return asked or 1.0
    fill = max if model.image.fit == "crop" else min
    one_tile = fill(tile / side for tile, side in zip(model.image.image_size, given.pixels.shape, strict=False))
    within_largest_side = (model.image.largest_side or math.inf) / max(given.pixels.shape[:2])
    return max(min(spec.condition_scale, within_largest_side), min(1.0, one_tile))


@torch.no_grad()
def sample_from_input(
    model: Model, request: SampleRequest, given: Input, index: int, scale: float, *, drawn_size: bool = False
) -> np.ndarray:
    """Return output number `index` of an input, as uint8 [height, width, channels].

    The model sees the input at `scale`. With `drawn_size`, the output is not brought back from that.
    """
    spec = _inputs_of(model.spec)
    size = tuple(side * spec.factor for side in given.pixels.shape[:2])
    working_size = tuple(max(1, round(side * scale)) for side in size)
    if math.prod(working_size) > MOST_PIXELS:
        raise TrainerError(f"At --input-scale {scale:g}, the picture is over the limit of {MOST_PIXELS:,} pixels.")
    # What lies under a hole must not reach the model, as it would through the filter's outer lobes.
    visible = given.pixels if given.holes is None else np.where(given.holes > 0, np.uint8(WHITE // 2), given.pixels)
    shown = Input(
        _resized(visible, working_size, spec.condition_filter if spec.task is Task.PAIRS else "bicubic"),
        None if given.holes is None else _resized_holes(given.holes, working_size),
    )
    output = _sample_at_own_size(model, request, shown, index)

    def at_full_size() -> np.ndarray:
        return _with_input_kept(_resized(output, size, "bicubic"), given, spec)

    if not drawn_size or working_size == size:
        return at_full_size()
    if given.holes is None:
        return _with_input_kept(output, shown, spec)
    # The model was shown wider holes, with grey in them. Neither may show in the pixels around.
    around = _resized(at_full_size() if given.is_cut_out else given.pixels, working_size, "bicubic")
    return _with_input_kept(output, Input(around, _touched_by(given.holes, working_size)), spec)


def sample_all_from_input(model: Model, request: SampleRequest, given: Input, asked_scale: float | None) -> Tensor:
    """Return all the request's outputs of one input: [count, channels, height, width] in 0..1, on the CPU."""
    scale = working_scale(model.spec, given, asked_scale)
    outputs = [sample_from_input(model, request, given, index, scale) for index in range(request.count)]
    return torch.cat([_as_batch(output) for output in outputs]) / WHITE


def _inputs_of(model: ModelSpec) -> InputOptions:
    assert model.conditioning.inputs is not None
    return model.conditioning.inputs


def _resized(pixels: np.ndarray, size: tuple[int, ...], resize_filter: str) -> np.ndarray:
    if pixels.shape[:2] == size:
        return pixels
    image = picture_of(pixels)
    return np.atleast_3d(np.array(image.resize((size[1], size[0]), resampling_for(image, resize_filter))))


def _resized_holes(holes: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Return holes that cover every pixel into which resizing has mixed some of a hole's content."""
    return _hardened(_resized(_hardened(holes), size, "bilinear"))


def _touched_by(holes: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Return holes that cover only the pixels whose own area has some of a hole in it."""
    shares = picture_of(holes).convert("F").resize((size[1], size[0]), Image.Resampling.BOX)
    return _hardened(np.atleast_3d(np.array(shares)))


def _hardened(holes: np.ndarray) -> np.ndarray:
    return np.where(holes > 0, WHITE, 0).astype(np.uint8)


def _with_input_kept(output: np.ndarray, given: Input, spec: InputOptions) -> np.ndarray:
    """Return the output with all that the input has settled put back, at the input's full resolution."""
    if spec.task not in (Task.COLOUR, Task.INPAINT):
        return output
    kept = np.empty_like(output)
    for first in range(0, len(output), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        known = None if given.holes is None else 1 - _as_batch(given.holes[rows]) / WHITE
        condition = Condition(input_images=from_bytes(_as_batch(given.pixels[rows])), input_known=known)
        kept[rows] = _as_pixels(keeping_the_input(from_bytes(_as_batch(output[rows])), condition, spec))
    return kept


def _as_batch(pixels: np.ndarray) -> Tensor:
    return rearrange(torch.tensor(pixels), "h w c -> 1 c h w")


def _as_pixels(image: Tensor) -> np.ndarray:
    return rearrange(to_bytes(image).cpu(), "1 c h w -> h w c").numpy()


def _sample_at_own_size(model: Model, request: SampleRequest, given: Input, index: int) -> np.ndarray:
    """Return an output of the input's size, block by block. Blocks and tiles are measured in latent positions."""
    spec, stride = _inputs_of(model.spec), model.codec.stride
    height, width = given.pixels.shape[:2]
    # Tiles begin on whole pixels of the small picture, as crops did in training, and on whole latent positions.
    multiple = math.lcm(spec.factor, stride)
    padding = [
        (0, max(tile - side, -side % multiple))
        for side, tile in zip((height, width), model.spec.image.image_size, strict=True)
    ]
    pixels = np.pad(given.pixels, [*padding, (0, 0)], "symmetric")
    holes = None if given.holes is None else np.pad(given.holes, [*padding, (0, 0)], "symmetric")
    latent_size = (pixels.shape[0] // stride, pixels.shape[1] // stride)

    output = np.zeros((*pixels.shape[:2], model.spec.image.channels), np.uint8)
    for block in blocks(latent_size, model.noise_shape[1:], multiple // stride, BLOCK_SIDE // stride):
        area, kept = block.area.times(stride), block.kept.times(stride)
        known = None if holes is None else (_as_batch(holes[_slices(area)]) == 0).float()
        condition = of_inputs(stretched(from_bytes(_as_batch(pixels[_slices(area)])), spec), known)
        if known is not None and known.all():  # there is nothing to paint here
            output[_slices(kept)] = pixels[_slices(kept)]
            continue
        inputs_at = partial(_inputs_at, condition.to(model.device), stride)
        image = sample_block(model, request, block, index, latent_size, inputs_at)
        output[_slices(kept)] = _as_pixels(kept.inside(area).of(image))
    return output[:height, :width]


def _slices(window: Window) -> tuple[slice, slice]:
    return slice(window.top, window.top + window.height), slice(window.left, window.left + window.width)


def _inputs_at(given: Condition, stride: int, windows: Sequence[Window]) -> Condition:
    assert given.input_images is not None and given.input_known is not None
    return of_inputs(crops(given.input_images, windows, stride), crops(given.input_known, windows, stride))
