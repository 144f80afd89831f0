"""A check for samples that copy training images. Good scores do not show it, since copies score best of all."""

import math
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from ddpm_trainer.core.images import to_grid
from ddpm_trainer.evaluation.shifts import moved_back
from ddpm_trainer.report.captions import enlarged, with_captions

_COPY_RATIO = 1 / 3
_VALUES_AT_ONCE = 2**24
_MID_GREY = 128
_PAIRS_SHOWN = 24
_SHEET_COLUMNS = 8
_LEAST_CAPTION_WIDTH = 64  # pixels


class CopyCheck(NamedTuple):
    """What `check_copies` found."""

    share: float | None
    """The share of the samples that are copies, or None if there is no second training image to tell by."""
    sheet: Image.Image
    """The most suspect samples, each with its nearest training image on its right, under headings that say so."""


def check_copies(samples: np.ndarray, pixels: np.ndarray, rows: np.ndarray) -> CopyCheck:
    """Find the samples that copy one of `pixels[rows]`: as it is, mirrored, or moved by up to an eighth of its side.

    A copy is under a third as far from its nearest training image as from the next, in pixels. That rule is from
    Yoon et al., 2023, "Diffusion probabilistic models generalize when they fail to memorize".
    Images are uint8 [n, height, width, channels], and `rows` must hold no image twice.
    """
    views = [samples, samples[:, :, ::-1], moved_back(samples, pixels, rows)]
    distances, nearest_rows = _two_nearest(views, pixels, rows)
    has_a_next = len(rows) > 1
    ratios = (distances[:, 0] / distances[:, 1]).nan_to_num(0) if has_a_next else distances[:, 0]
    share = float((ratios < _COPY_RATIO).double().mean()) if has_a_next else None

    suspects = ratios.argsort(stable=True)[:_PAIRS_SHOWN].numpy()
    original_rows = nearest_rows[:, 0].numpy()[suspects]
    pairs = np.stack([samples[suspects], pixels[original_rows]], axis=1)
    tiles = rearrange(torch.tensor(pairs), "n two h w c -> (n two) c h w") / 255
    captions = ["sample", "real"] * min(len(pairs), _SHEET_COLUMNS // 2)
    sheet = enlarged(to_grid(tiles, columns=len(captions)), _LEAST_CAPTION_WIDTH * len(captions))
    return CopyCheck(share, with_captions(sheet, captions))


def _two_nearest(views: list[np.ndarray], pixels: np.ndarray, rows: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the distances from each sample, in its best view, to its two nearest images, and their rows: [n, 2]."""
    count = len(views[0])
    queries = [torch.tensor(view.reshape(count, -1).copy()).float() - _MID_GREY for view in views]

    distances = torch.full((count, 2), torch.inf)
    nearest_rows = torch.zeros(count, 2, dtype=torch.long)
    values_per_row = max(views[0][0].size, count)  # its pixels, or its distances to the samples
    blocks = math.ceil(len(rows) * values_per_row / _VALUES_AT_ONCE)
    for block in np.array_split(rows, blocks):
        if not len(block):
            continue
        images = torch.tensor(pixels[block]).flatten(1).float() - _MID_GREY
        block_distances = torch.stack([torch.cdist(query, images) for query in queries]).amin(0)
        block_rows = torch.tensor(block).expand(count, -1)
        # The best two so far compete with the block.
        distances, winners = torch.cat([distances, block_distances], 1).topk(2, largest=False)
        nearest_rows = torch.cat([nearest_rows, block_rows], 1).gather(1, winners)
    return distances, nearest_rows
