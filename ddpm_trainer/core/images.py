"""Tensors in 0..1 as picture files."""

import math
from pathlib import Path

import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from ddpm_trainer.core.files import atomic_write
from ddpm_trainer.errors import TrainerError

_GRID_PADDING = 2  # pixels


def to_picture(image: Tensor) -> Image.Image:
    """Convert [1, 3 or 4, height, width] to a grey, RGB or RGBA picture."""
    if not image.isfinite().all():
        raise TrainerError("The model drew pixels that are not finite.")
    if image.ndim != 3 or len(image) not in (1, 3, 4):
        raise TrainerError(f"An image must be [1, 3 or 4 channels, height, width], not {list(image.shape)}.")
    pixels = (image.detach().float().cpu() * 255).round().clamp(0, 255).to(torch.uint8)
    return Image.fromarray(rearrange(pixels, "c h w -> h w c").squeeze(2).numpy())


def to_grid(images: Tensor, columns: int | None = None) -> Image.Image:
    """Lay [n, channels, height, width] out in rows, as near to a square as n allows unless `columns` is given."""
    from torchvision.utils import make_grid  # a slow import, which commands that make no grid are spared

    columns = columns or math.ceil(math.sqrt(len(images)))
    grid = make_grid(images.float().cpu(), nrow=columns, padding=_GRID_PADDING)
    channels = images.shape[1]
    return to_picture(grid[:channels])  # make_grid turns grey into RGB


def save_png(picture: Image.Image, path: Path) -> None:
    """Write a PNG file, whole or not at all."""
    with atomic_write(path) as file:
        picture.save(file, "PNG")
