"""Reading one picture that a user names, such as one to vary or to inpaint."""

import io
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from ddpm_trainer.config.data import ImageOptions
from ddpm_trainer.config.inputs import WHITE, InputOptions
from ddpm_trainer.core.images import to_picture
from ddpm_trainer.data.entries import UNSUPPORTED_SUFFIXES, Entry, Unusable, suffix_of
from ddpm_trainer.data.images.decode import our_pillow_rules
from ddpm_trainer.data.images.resize import Cut, Resized, Target, resize_entry
from ddpm_trainer.data.images.value_ranges import Range, ValueRanges
from ddpm_trainer.errors import TrainerError

_ROUNDING = 0.01
_OTHER_COLOUR_SPACES = ("YCbCr", "HSV", "LAB", "RGBX")

Picture = str | os.PathLike[str] | Image.Image | Tensor
"""A file, an open image, or [channels, height, width] in 0..1."""


def read_picture(path: str, spec: ImageOptions) -> Tensor:
    """Return a picture as [1, channels, height, width] in 0..1, read as training images are."""
    target = Target(*spec.image_size, spec.channels, spec.fit, spec.background, spec.resize_filter)
    return rearrange(torch.tensor(_read(Entry(path, Path(path)), target).pixels), "h w c -> 1 c h w") / 255


def read_whole(
    picture: Picture, channels: int, background: str, ranges: Mapping[str, Range], half: str | None = None
) -> np.ndarray:
    """Return a picture at its own size as uint8 [height, width, channels], read as training images are."""
    target = Target(1, 1, channels, background=background, cut=Cut(half, whole=True), ranges=ValueRanges(ranges))
    whole = _read(_entry_of(picture), target).whole
    assert whole is not None
    return whole


def read_mask(picture: Picture) -> np.ndarray:
    """Return a mask at its own size as uint8 [height, width, 1]: 255 in what it marks, and 0 elsewhere."""
    mask = _read(_entry_of(picture), Target(1, 1, 1, cut=Cut(whole=True, is_mask=True))).whole
    assert mask is not None
    return mask


def name_of(picture: Picture) -> str:
    """Return what to call a picture at the start of a message."""
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else "The picture"


def stretched(inputs: Tensor, spec: InputOptions) -> Tensor:
    """Return inputs in -1..1, scaled so that the byte that counts as their white is 1."""
    return inputs if spec.condition_white == WHITE else ((inputs + 1) * (WHITE / spec.condition_white) - 1).clamp(max=1)


def _entry_of(picture: Picture) -> Entry:
    if isinstance(picture, Tensor):
        values = picture if picture.is_floating_point() else picture / WHITE
        if values.numel() and (values.min() < -_ROUNDING or values.max() > 1 + _ROUNDING):
            raise TrainerError(f"A picture's values must be in 0..1, not {values.min():.3g}..{values.max():.3g}.")
        picture = to_picture(values[0] if values.ndim == 4 and len(values) == 1 else values)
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
    return Entry(os.fspath(picture), Path(picture))


def _read(entry: Entry, target: Target) -> Resized:
    try:
        with our_pillow_rules():
            return resize_entry(entry, target)
    except Unusable as error:
        raise TrainerError(f"{entry.name} {error}.") from error
