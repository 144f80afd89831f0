"""`sample --no-copies`: drawing other pictures in place of those that copy a training image."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ddpm_trainer.core.images import to_pixels
from ddpm_trainer.core.randomness import Purpose, root_key
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.sampling import SampleRequest

_MOST_TRIES = 50
_SEEDS = 2**63


def draw_without_copies(
    draw: Callable[[SampleRequest], list[Tensor]],
    request: SampleRequest,
    are_copies: Callable[[np.ndarray], np.ndarray],
) -> tuple[list[Tensor], list[int]]:
    """Return the frames of one batch, and the seed of each picture. `draw` gives the frames of a request.

    A copy gives way to the picture of its index under the next seed of a fixed series. So a picture still depends only
    on the seed and its index, and keeps its class or its prompt.
    """
    frames = draw(request)
    seeds = np.full(len(frames[-1]), request.seed)
    suspects = np.arange(len(seeds))
    for attempt in range(1, _MOST_TRIES + 1):
        suspects = suspects[are_copies(to_pixels(frames[-1])[suspects])]
        if not len(suspects):
            return frames, seeds.tolist()
        seeds[suspects] = seed = root_key(request.seed, Purpose.REDRAW, attempt) % _SEEDS
        places = torch.from_numpy(suspects)
        for frame, other in zip(frames, draw(replace(request, seed=seed)), strict=True):
            frame[places] = other[places]
    raise TrainerError(
        f"{_MOST_TRIES} tries at one picture gave only copies of training images. Sample from an earlier checkpoint."
    )
