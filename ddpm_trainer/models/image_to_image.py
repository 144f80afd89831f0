"""Sampling from an image-to-image model, for an input of any size and shape."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from torch import Tensor

from ddpm_trainer.config.data import PICTURE_CHANNELS
from ddpm_trainer.config.inputs import WHITE, InputOptions, Task
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.core.console import warn
from ddpm_trainer.core.images import LUMA, from_bytes, picture_of, to_bytes
from ddpm_trainer.data.images.decode import MOST_PIXELS
from ddpm_trainer.data.images.label_maps import filter_for, resized_by
from ddpm_trainer.data.images.picture import Picture, check_mask, name_of, read_mask, read_whole, stretched
from ddpm_trainer.data.store import high_bytes
from ddpm_trainer.data.views import joined_channels
from ddpm_trainer.diffusion.tiling import Window, blocks
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.conditioning import keeping_the_input, of_inputs
from ddpm_trainer.models.sampling import Model, SampleRequest
from ddpm_trainer.models.tiled import BLOCK_SIDE, crops, sample_block

_PLACES_TO_A_TILE = 8  # to a side, at which a hole is measured
_ROWS_AT_ONCE = 256
_SAME_SHAPE_WITHIN = 0.02  # of the aspect ratio


class Input(NamedTuple):
    """One input, or several joined, as uint8 or uint16 [height, width, channels]."""

    pixels: np.ndarray
    holes: np.ndarray | None
    """For inpainting, one channel of uint8: 255 where a pixel is to be painted, and 0 where it stays."""
    is_cut_out: bool = False
    """Whether the holes are transparency, beneath which the colours mean nothing."""
    opacity: np.ndarray | None = None
    """One channel that the model does not draw, and that the output is to keep."""
    doubt: str | None = None
    """A sentence about its mask."""


def read_input(
    model: ModelSpec, picture: Picture | Sequence[Picture], mask: Picture | None = None, half: str | None = None
) -> Input:
    """Return an input, read as training read them. An inpainting model's holes are the mask's, or else clear pixels."""
    spec, background = _inputs_of(model), model.image.background
    first, *more = pictures = picture if isinstance(picture, list | tuple) else [cast(Picture, picture)]
    if len(pictures) != len(spec.forms):
        raise TrainerError(f"This model takes {len(spec.forms)} input(s) for each picture. --more-input adds one.")
    if mask is not None and spec.task is not Task.INPAINT:
        raise TrainerError("Only a model trained with --condition mask takes a mask with its input.")
    form, *more_forms = spec.forms
    pixels = read_whole(first, form, background, half)
    size = pixels.shape[:2]
    if math.prod(_output_size(size, spec)) > MOST_PIXELS:
        raise TrainerError(f"{name_of(first)} would give a picture over the limit of {MOST_PIXELS:,} pixels.")
    if more:
        others = (read_whole(each, its_form, background) for each, its_form in zip(more, more_forms, strict=True))
        return Input(joined_channels([pixels, *(_resized(each, size, spec.condition_filter) for each in others)]), None)

    given, shows_the_same = Input(pixels, None), spec.task is not Task.PAIRS or spec.condition_growth > 1
    if shows_the_same and not form.bands and not model.image.with_masks:
        given = _with_opacity(given, read_whole(first, form.but(channels=4), background, half))
    if spec.task is not Task.INPAINT:
        return given._replace(pixels=_filled(given)) if model.image.channels != 4 else Input(pixels, None)
    if mask is not None:
        holes, doubt = _read_holes(mask, size)
        return given._replace(holes=holes, doubt=doubt, opacity=None if form.channels == 4 else given.opacity)
    if given.opacity is None:
        raise TrainerError(f"{name_of(first)} has no transparent part to paint. Give --mask, in white on black.")
    return Input(given.pixels, WHITE - high_bytes(given.opacity), is_cut_out=True)


def _with_opacity(given: Input, rgba: np.ndarray) -> Input:
    """Return an input that has any transparency with its own colours, and with none of the background's."""
    if rgba[..., 3].min() == np.iinfo(rgba.dtype).max:
        return given
    channels = given.pixels.shape[2]
    colours = rgba[..., :channels] if channels > 1 else (rgba[..., :3] @ LUMA).round().astype(rgba.dtype)[..., None]
    return given._replace(pixels=colours, opacity=rgba[..., 3:])


def _filled(given: Input) -> np.ndarray:
    """Return the pixels with the nearest visible colours beneath their transparency, so that no fringe is drawn."""
    if given.opacity is None:
        return given.pixels

    def filled(weighted: Tensor, weights: Tensor) -> Tensor:
        colours = weighted / weights.clamp(min=torch.finfo(weights.dtype).tiny)
        if weights.numel() == 1:
            return colours
        coarse = filled(*(F.avg_pool2d(each, 2, ceil_mode=True) for each in (weighted, weights)))
        return colours.where(weights > 0, F.interpolate(coarse, weights.shape[2:], mode="bilinear"))

    weights = _as_batch(given.opacity).float()
    colours = filled(_as_batch(given.pixels).float() * weights, weights)
    return rearrange(colours.round().numpy().astype(given.pixels.dtype), "1 c h w -> h w c")


def _read_holes(mask: Picture, size: tuple[int, ...]) -> tuple[np.ndarray, str | None]:
    """Return a mask at the input's size, with a hard edge, and any doubt about it."""
    marked = read_mask(mask)
    doubt = check_mask(marked, name_of(mask))
    if abs(marked.shape[0] * size[1] / (marked.shape[1] * size[0]) - 1) > _SAME_SHAPE_WITHIN:
        raise TrainerError(
            f"{name_of(mask)} is {marked.shape[1]}x{marked.shape[0]}, which is not the shape of its input, "
            f"{size[1]}x{size[0]}."
        )
    return _resized(np.where(marked > WHITE // 2, WHITE, 0).astype(np.uint8), size, "nearest"), doubt


def has_too_large_a_hole(model: ModelSpec, given: Input, scale: float) -> bool:
    """Return whether some tile would see nothing but hole, which no example of training did."""
    if given.holes is None:
        return False
    step = max(1, round(min(model.image.image_size) / scale / _PLACES_TO_A_TILE))
    known = _as_batch(given.holes[::step, ::step] == 0).float()
    tile = [
        min(side, math.ceil(own / scale / step))
        for own, side in zip(model.image.image_size, known.shape[2:], strict=True)
    ]
    return not F.max_pool2d(known, tile, stride=1).all()


def _output_size(size: tuple[int, ...], spec: InputOptions) -> tuple[int, ...]:
    return tuple(round(side * spec.factor * spec.condition_growth) for side in size)


def working_scale(model: ModelSpec, given: Input, asked: float | None) -> float:
    """Return the size at which the model is shown the input, as a factor of its own or, to upscale, of N times that.

    That is the size at which training showed it things, but no input is shrunk to less than one tile.
    """
    spec = _inputs_of(model)
    if asked or spec.task is Task.UPSCALE:
        return asked or 1.0
    fill = max if model.image.fit == "crop" else min
    one_tile = fill(tile / side for tile, side in zip(model.image.image_size, given.pixels.shape, strict=False))
    within_largest_side = (model.image.largest_side or math.inf) / max(given.pixels.shape[:2])
    return max(min(spec.condition_scale, within_largest_side), min(spec.condition_growth, one_tile))


@torch.no_grad()
def sample_from_input(
    model: Model, request: SampleRequest, given: Input, index: int, scale: float, *, drawn_size: bool = False
) -> np.ndarray:
    """Return output number `index` of an input, as [height, width, channels] at the depth of the model's images.

    The model sees the input at `scale`. With `drawn_size`, the output is not brought back from that.
    """
    spec = _inputs_of(model.spec)
    size = _output_size(given.pixels.shape[:2], spec)
    working_size = tuple(max(1, round(side * spec.factor * scale)) for side in given.pixels.shape[:2])
    if math.prod(working_size) > MOST_PIXELS:
        raise TrainerError(f"At --input-scale {scale:g}, the picture is over the limit of {MOST_PIXELS:,} pixels.")
    # What lies under a hole must not reach the model, as it would through the filter's outer lobes.
    grey = given.pixels.dtype.type(np.iinfo(given.pixels.dtype).max // 2)
    visible = given.pixels if given.holes is None else np.where(given.holes > 0, grey, given.pixels)
    kinds = np.split(visible, np.cumsum([form.channels for form in spec.forms])[:-1], axis=2)
    how = spec.condition_filter if spec.task is Task.PAIRS else "bicubic"
    shown = Input(
        np.dstack(
            [
                _resized(kind, working_size, how, are_bands=form.bands)
                for kind, form in zip(kinds, spec.forms, strict=True)
            ]
        ),
        None if given.holes is None else _resized_holes(given.holes, working_size),
    )
    output = _sample_at_own_size(model, request, shown, index)

    resized = partial(
        _resized, resize_filter="bicubic", are_bands=model.spec.image.bands or model.spec.image.with_masks
    )

    def at_full_size() -> np.ndarray:
        return _with_input_kept(resized(output, size), given, spec)

    if not drawn_size or working_size == size:
        return _with_opacity_kept(at_full_size(), given)
    if given.holes is None:
        return _with_opacity_kept(_with_input_kept(output, shown, spec), given)
    # The model was shown wider holes, with grey in them. Neither may show in the pixels around.
    around = resized(at_full_size() if given.is_cut_out else given.pixels, working_size)
    return _with_opacity_kept(
        _with_input_kept(output, Input(around, _touched_by(given.holes, working_size)), spec), given
    )


def _with_opacity_kept(output: np.ndarray, given: Input) -> np.ndarray:
    """Return the output as RGBA if its input had transparency. What was painted is opaque."""
    if given.opacity is None:
        return output
    opaque = np.iinfo(given.opacity.dtype).max
    opacity = given.opacity if given.holes is None else np.where(given.holes > 0, opaque, given.opacity)
    colours = np.broadcast_to(output, (*output.shape[:2], 3))
    return joined_channels([colours, _resized(opacity, output.shape[:2], "bicubic")])


def sample_all_from_input(model: Model, request: SampleRequest, given: Input, asked_scale: float | None) -> Tensor:
    """Return all the request's outputs of one input: [count, channels, height, width] in 0..1, on the CPU."""
    scale = working_scale(model.spec, given, asked_scale)
    if given.doubt:
        warn(given.doubt)
    outputs = [sample_from_input(model, request, given, index, scale) for index in range(request.count)]
    return torch.cat([_as_batch(output).float() / np.iinfo(output.dtype).max for output in outputs])


def _inputs_of(model: ModelSpec) -> InputOptions:
    assert model.conditioning.inputs is not None
    return model.conditioning.inputs


def _resized(pixels: np.ndarray, size: tuple[int, ...], resize_filter: str, *, are_bands: bool = False) -> np.ndarray:
    if pixels.shape[:2] == size:
        return pixels

    def resized(image: Image.Image) -> np.ndarray:
        how = filter_for(image, resize_filter, image.height / size[0])
        return np.atleast_3d(np.array(resized_by(how, image, (size[1], size[0]))))

    if pixels.dtype == np.uint8 and not are_bands and pixels.shape[2] in PICTURE_CHANNELS:
        return resized(picture_of(pixels))
    white = np.iinfo(pixels.dtype).max
    planes = (resized(Image.fromarray(plane / np.float32(white))) for plane in np.moveaxis(pixels, 2, 0))
    return np.dstack([(white * plane).round().clip(0, white).astype(pixels.dtype) for plane in planes])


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
        kept[rows] = _as_pixels(keeping_the_input(from_bytes(_as_batch(output[rows])), condition, spec), kept)
    return kept


def _as_batch(pixels: np.ndarray) -> Tensor:
    return rearrange(torch.tensor(pixels), "h w c -> 1 c h w")


def _as_pixels(image: Tensor, like: np.ndarray) -> np.ndarray:
    return rearrange(to_bytes(image.cpu(), 8 * like.itemsize), "1 c h w -> h w c").numpy()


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

    output = np.zeros((*pixels.shape[:2], model.spec.image.shape[0]), f"uint{model.spec.image.bits or 8}")
    for block in blocks(latent_size, model.noise_shape[1:], multiple // stride, BLOCK_SIDE // stride):
        area, kept = block.area.times(stride), block.kept.times(stride)
        known = None if holes is None else (_as_batch(holes[_slices(area)]) == 0).float()
        condition = of_inputs(stretched(from_bytes(_as_batch(pixels[_slices(area)])), spec), known)
        if known is not None and known.all():  # there is nothing to paint here
            output[_slices(kept)] = pixels[_slices(kept)]
            continue
        inputs_at = partial(_inputs_at, condition.to(model.device), stride)
        image = sample_block(model, request, block, index, latent_size, inputs_at)
        output[_slices(kept)] = _as_pixels(kept.inside(area).of(image), output)
    return output[:height, :width]


def _slices(window: Window) -> tuple[slice, slice]:
    return slice(window.top, window.top + window.height), slice(window.left, window.left + window.width)


def _inputs_at(given: Condition, stride: int, windows: Sequence[Window]) -> Condition:
    assert given.input_images is not None and given.input_known is not None
    return of_inputs(crops(given.input_images, windows, stride), crops(given.input_known, windows, stride))
