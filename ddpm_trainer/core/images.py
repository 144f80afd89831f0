"""Tensors in 0..1 as picture files."""

import math
from pathlib import Path

import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from ddpm_trainer.core.files import atomic_write
from ddpm_trainer.errors import TrainerError


def to_picture(image: Tensor) -> Image.Image:
    """[1, 3 or 4, height, width] to a grey, RGB or RGBA picture."""
    if not image.isfinite().all():
        raise TrainerError("The model drew pixels that are not finite.")
    if image.ndim != 3 or len(image) not in (1, 3, 4):
        raise TrainerError(f"An image must be [1, 3 or 4 channels, height, width], not {list(image.shape)}.")
    levels = (image.detach().float().cpu() * 255).round().clamp(0, 255).to(torch.uint8)
    return Image.fromarray(rearrange(levels, "c h w -> h w c").squeeze(2).numpy())


def to_grid(images: Tensor, columns: int | None = None) -> Image.Image:
    """[n, channels, height, width] in rows, as near to a square as n allows unless `columns` is given."""
    from torchvision.utils import make_grid  # a slow import, which commands that draw no grid are spared

    grid = make_grid(images.float().cpu(), nrow=columns or math.ceil(math.sqrt(len(images))), padding=2)
    return to_picture(grid[: images.shape[1]])  # make_grid turns grey into RGB


def save_png(picture: Image.Image, path: Path) -> None:
    with atomic_write(path) as file:
        picture.save(file, "PNG")
