"""Reading one picture that a user names, such as one to vary or to inpaint."""

import io
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from ddpm_trainer.config.data import PICTURE_CHANNELS, ImageOptions
from ddpm_trainer.config.inputs import WHITE, InputForm, InputOptions
from ddpm_trainer.core.images import to_picture
from ddpm_trainer.data.entries import UNSUPPORTED_SUFFIXES, Entry, Unusable, blaming_the_file, suffix_of
from ddpm_trainer.data.images.decode import our_pillow_rules
from ddpm_trainer.data.images.masks import doubt_about
from ddpm_trainer.data.images.resize import Cut, Resized, Target, resize_entry
from ddpm_trainer.data.images.value_ranges import ANY_KIND, Range, ValueRanges, extent_of
from ddpm_trainer.errors import TrainerError

_ROUNDING = 0.01
_RGBA = InputForm(channels=4, bits=8, bands=False, white=WHITE, ranges={})
_OTHER_COLOUR_SPACES = ("YCbCr", "HSV", "LAB", "RGBX")

Picture = str | os.PathLike[str] | Image.Image | Tensor
"""A file, an open image, or [channels, height, width] in 0..1."""


def read_picture(path: str, spec: ImageOptions) -> Tensor:
    """Return a picture as [1, channels, height, width] in 0..1, read as training images are."""
    if spec.with_masks:
        raise TrainerError("A model that draws images with their masks cannot vary an --image.")
    ranges = {ANY_KIND: (spec.own_form.black, spec.own_form.white)} if spec.own_form else {}
    target = Target(*spec.image_size, spec.channels, spec.fit, spec.background, spec.resize_filter)
    return _as_tensor(_read(path, replace(target, bits=spec.bits or 8, bands=bool(spec.bands)), ranges).pixels)


def read_mask_of_picture(path: str, spec: ImageOptions, warn: Callable[[str], None]) -> Tensor:
    """Return a mask as [1, 1, height, width] in 0..1, cut as `read_picture` cuts its picture."""
    mask = _read(path, Target(*spec.image_size, 1, spec.fit, cut=Cut(is_mask=True))).pixels
    if doubt := check_mask(mask, path):
        warn(doubt)
    return _as_tensor(mask)


def check_mask(mask: np.ndarray, name: str) -> str | None:
    """Refuse a mask of what to paint if it is empty, and return any other doubt about it as a sentence."""
    if not mask.any():
        raise TrainerError(f"{name} has no white in it, so nothing would be painted.")
    return (doubt := doubt_about(mask)) and f"{name} {doubt}."


def _as_tensor(pixels: np.ndarray) -> Tensor:
    return rearrange(torch.tensor(pixels).float(), "h w c -> 1 c h w") / np.iinfo(pixels.dtype).max


def read_whole(
    picture: Picture, form: InputForm = _RGBA, background: str = "#ffffff", half: str | None = None
) -> np.ndarray:
    """Return a picture at its own size as uint8 or uint16 [height, width, channels], read as training images are."""
    cut = Cut(half, whole=True)
    target = Target(1, 1, form.channels, background=background, cut=cut, bits=form.bits, bands=form.bands)
    whole = _read(picture, target, form.ranges).whole
    assert whole is not None
    return whole


def read_mask(picture: Picture) -> np.ndarray:
    """Return a mask at its own size as uint8 [height, width, 1]: 255 in what it marks, and 0 elsewhere."""
    mask = _read(picture, Target(1, 1, 1, cut=Cut(whole=True, is_mask=True))).whole
    assert mask is not None
    return mask


def name_of(picture: Picture) -> str:
    """Return what to call a picture at the start of a message."""
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else "The picture"


def stretched(inputs: Tensor, spec: InputOptions) -> Tensor:
    """Return inputs in -1..1, scaled so that the byte that counts as their white is 1."""
    forms = spec.forms
    if all(form.white == WHITE for form in forms):
        return inputs
    parts = zip(inputs.split([form.channels for form in forms], dim=1), forms, strict=True)
    return torch.cat([((part + 1) * (WHITE / form.white) - 1).clamp(max=1) for part, form in parts], dim=1)


def _entry_of(picture: Picture, target: Target) -> Entry:
    if isinstance(picture, Tensor):
        values = picture if picture.is_floating_point() else picture / WHITE
        if values.numel() and (values.min() < -_ROUNDING or values.max() > 1 + _ROUNDING):
            raise TrainerError(f"A picture's values must be in 0..1, not {values.min():.3g}..{values.max():.3g}.")
        values = values[0] if values.ndim == 4 and len(values) == 1 else values
        if values.ndim == 3 and (target.bands or target.bits > 8):
            return Entry("The picture", values.detach().float().cpu().movedim(0, 2).numpy(), ends=(0, 1))
        picture = to_picture(values)
    if isinstance(picture, Image.Image):
        # By way of a file, so that its depth, its orientation and its profile count just as a file's would.
        file = io.BytesIO()
        if picture.mode in _OTHER_COLOUR_SPACES:
            picture = picture.convert("RGB")
        is_beyond_png = picture.mode in ("CMYK", "F", "I")
        picture.save(file, "TIFF" if is_beyond_png else "PNG", exif=picture.getexif(), compress_level=0)
        return Entry("The picture", file.getvalue())
    if not isinstance(picture, str | os.PathLike):
        raise TrainerError(f"A picture must be a path, a PIL image or a tensor, not a {type(picture).__name__}.")
    if (suffix := suffix_of(os.fspath(picture))) in UNSUPPORTED_SUFFIXES:
        raise TrainerError(f"{os.fspath(picture)} is a {suffix} file, which is not read; export it as JPEG or PNG.")
    if suffix == ".npy":
        return _array_entry(Path(picture), target.channels, target.ranges)
    return Entry(os.fspath(picture), Path(picture))


def _array_entry(path: Path, channels: int, ranges: ValueRanges) -> Entry:
    """Return the one picture of an .npy file, whose channels may come first if their number shows that."""
    with blaming_the_file(path, "cannot be read as an array", (OSError, ValueError, EOFError)):
        values = np.load(path, mmap_mode="r")
    if values.ndim not in (2, 3) or not values.size:
        raise Unusable(f"has shape {list(values.shape)}, and one picture is [H, W], [H, W, C] or [C, H, W]")
    values = np.atleast_3d(values)
    first, last = ((side == channels, side in PICTURE_CHANNELS) for side in values.shape[::2])
    values = np.moveaxis(values, 0, 2) if first > last else values
    extent = extent_of(values)
    return Entry(str(path), np.asarray(values), ends=ranges.range_of(extent) if extent else (0, WHITE))


def _read(picture: Picture, target: Target, ranges: Mapping[str, Range] | None = None) -> Resized:
    target = replace(target, ranges=ValueRanges(ranges or {}))
    try:
        with our_pillow_rules():
            return resize_entry(_entry_of(picture, target), target)
    except Unusable as error:
        raise TrainerError(f"{name_of(picture)} {error}.") from error
