"""Reading one picture that a user names, such as one to vary or to inpaint."""

from pathlib import Path

import torch
from einops import rearrange
from torch import Tensor

from ddpm_trainer.config.data import ImageSpec
from ddpm_trainer.data.entries import Entry, Unusable
from ddpm_trainer.data.images.decode import our_pillow_rules
from ddpm_trainer.data.images.resize import Target, resize_entry
from ddpm_trainer.errors import TrainerError


def read_picture(path: str, spec: ImageSpec) -> Tensor:
    """Return a picture as [1, channels, height, width] in 0..1, read as training images are."""
    target = Target(*spec.image_size, spec.channels, spec.fit, spec.background, spec.resize_filter)
    try:
        with our_pillow_rules():
            pixels = resize_entry(Entry(path, Path(path)), target).pixels
    except Unusable as error:
        raise TrainerError(f"{path} {error}.") from error
    return rearrange(torch.tensor(pixels), "h w c -> 1 c h w") / 255
