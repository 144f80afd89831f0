"""Images as tensors, as bytes and as picture files. A picture is made from 0..1, and a model works in -1..1."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ddpm_trainer.core.files import atomic_write
from ddpm_trainer.errors import TrainerError

_GRID_PADDING = 2  # pixels
_NAME_SIZE, _NAME_MARGIN = 12, 4  # pixels
_LONGEST_NAME = 32  # characters
_DTYPES = {8: torch.uint8, 16: torch.uint16}
LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow and JPEG


def from_bytes(pixels: Tensor) -> Tensor:
    """Convert uint8 or uint16 to -1..1."""
    return pixels.float().div_(torch.iinfo(pixels.dtype).max / 2).sub_(1)


def to_bytes(images: Tensor, bits: int = 8) -> Tensor:
    """Convert -1..1 to uint8, or to uint16."""
    white = 2**bits - 1
    return ((images + 1) * (white / 2)).round_().clamp_(0, white).to(_DTYPES[bits])


def to_pixels(images: Tensor, bits: int = 8) -> np.ndarray:
    """Convert [n, channels, height, width] in 0..1 to uint8 or uint16 [n, height, width, channels], as files hold."""
    white = 2**bits - 1
    return rearrange((white * images.cpu()).round().clamp(0, white).to(_DTYPES[bits]), "n c h w -> n h w c").numpy()


def from_pixels(pixels: np.ndarray) -> Tensor:
    """Convert uint8 [n, height, width, channels] to [n, channels, height, width] in 0..1."""
    return rearrange(torch.from_numpy(pixels), "n h w c -> n c h w") / 255


def luma(images: Tensor) -> Tensor:
    """Return the grey of [n, 3 or 4, height, width], as one channel."""
    return sum((weight * images[:, [channel]] for channel, weight in enumerate(LUMA)), images.new_zeros(()))


def as_channels(images: Tensor, channels: int) -> Tensor:
    """Return images with 1, 3 or 4 channels. Transparency and further bands are dropped, or opacity is added."""
    if images.shape[1] not in (1, 3, 4):
        images = images[:, :3] if images.shape[1] > 4 else images[:, :1]
    if images.shape[1] == channels:
        return images
    if channels == 1:
        return luma(images)
    colours = images[:, :3].expand(-1, 3, -1, -1)
    return colours if channels == 3 else torch.cat([colours, torch.ones_like(images[:, :1])], dim=1)


def picture_of(pixels: np.ndarray) -> Image.Image:
    """Convert uint8 [height, width, 1, 3 or 4] to a grey, RGB or RGBA picture."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def to_picture(image: Tensor) -> Image.Image:
    """Convert [1, 3 or 4, height, width] to a grey, RGB or RGBA picture."""
    if not image.isfinite().all():
        raise TrainerError("The model drew pixels that are not finite.")
    if image.ndim != 3 or len(image) not in (1, 3, 4):
        raise TrainerError(f"An image must be [1, 3 or 4 channels, height, width], not {list(image.shape)}.")
    return picture_of(to_pixels(image.detach().float()[None])[0])


def to_grid(images: Tensor, columns: int | None = None) -> Image.Image:
    """Lay [n, channels, height, width] out in rows, as near to a square as n allows unless `columns` is given."""
    from torchvision.utils import make_grid  # a slow import, which commands that make no grid are spared

    columns = columns or math.ceil(math.sqrt(len(images)))
    grid = make_grid(images.float().cpu(), nrow=columns, padding=_GRID_PADDING)
    channels = images.shape[1]
    return to_picture(grid[:channels])  # make_grid turns grey into RGB


def with_row_names(grid: Image.Image, names: Sequence[str]) -> Image.Image:
    """Return a grid with a name to the right of each of its equal rows, or as it is if there are none."""
    if not names:
        return grid
    row_height = grid.height / len(names)
    font = ImageFont.load_default(min(_NAME_SIZE, row_height))
    names = [" ".join(name.split())[:_LONGEST_NAME] for name in names]
    width = math.ceil(max(map(font.getlength, names))) + 2 * _NAME_MARGIN
    sheet = Image.new(grid.mode, (grid.width + width, grid.height), "white")
    sheet.paste(grid)
    for row, name in enumerate(names):
        ImageDraw.Draw(sheet).text((grid.width + _NAME_MARGIN, (row + 0.5) * row_height), name, "black", font, "lm")
    return sheet


def save_png(picture: Image.Image, path: Path) -> None:
    """Write a PNG file, whole or not at all."""
    with atomic_write(path) as file:
        picture.save(file, "PNG")
