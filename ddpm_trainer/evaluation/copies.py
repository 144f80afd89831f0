"""Does the model copy its training images? Good scores do not say, since copies score best of all."""

from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from PIL import Image

from ddpm_trainer.core.images import to_grid

_VALUES_AT_ONCE = 2**24
_PAIRS_SHOWN = 24


class CopyCheck(NamedTuple):
    share: float
    sheet: Image.Image
    """The most suspect samples, each with its nearest training image on its right."""


def check_copies(samples: np.ndarray, pixels: np.ndarray, rows: np.ndarray, flips: bool) -> CopyCheck:
    """A copy is under a third as far from its nearest training image as from the next, in pixels.

    That rule is from Yoon et al., 2023, "Diffusion probabilistic models generalize when they fail to memorize".
    `rows` must hold no image twice.
    """
    views = [samples, samples[:, :, ::-1]] if flips else [samples]
    queries = [torch.tensor(view.reshape(len(view), -1).copy()).float() - 128 for view in views]
    distances, nearest = torch.full((len(samples), 2), torch.inf), torch.zeros(len(samples), 2, dtype=torch.long)
    for block in np.array_split(rows, -(-len(rows) * max(samples[0].size, len(samples)) // _VALUES_AT_ONCE)):
        if len(block):
            images = torch.tensor(pixels[block]).flatten(1).float() - 128
            apart = torch.stack([torch.cdist(each, images) for each in queries]).amin(0)
            distances, chosen = torch.cat([distances, apart], 1).topk(2, largest=False)
            nearest = torch.cat([nearest, torch.tensor(block).expand(len(samples), -1)], 1).gather(1, chosen)
    ratios = (distances[:, 0] / distances[:, 1]).nan_to_num(0)
    suspects = ratios.argsort(stable=True)[:_PAIRS_SHOWN].numpy()
    pairs = np.stack([samples[suspects], pixels[nearest[:, 0].numpy()[suspects]]], axis=1)
    sheet = to_grid(rearrange(torch.tensor(pairs), "n two h w c -> (n two) c h w") / 255, columns=8)
    return CopyCheck(float((ratios < 1 / 3).double().mean()), sheet)
