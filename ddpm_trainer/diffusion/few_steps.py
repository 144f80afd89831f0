"""The noise levels of sampling in a few network calls: the mixture goes down to its switch, and the network on."""

import math

import torch

from ddpm_trainer.diffusion.objectives import SPACING_POWER


def levels_before_switch(switch: float, steps: int) -> list[float]:
    """Return half log-SNRs from pure noise to `switch`. The first steps, which decide the colour, are the shortest."""
    progress = torch.linspace(0, 1, steps + 1, dtype=torch.float64)[:-1] ** SPACING_POWER
    alphas = progress / (1 + math.exp(-switch))
    return [*alphas.logit().tolist(), switch]


def even_levels(first: float, steps: int, final_noise: float) -> list[float]:
    """Return the half log-SNRs at which `steps` steps begin, evenly spaced in sigma from `first` on, and then +inf.

    The last begins at a sigma of `final_noise`, kept between one step's length and half of the first sigma.
    """
    first_sigma = 1 / (1 + math.exp(first))
    last_sigma = min(max(final_noise, first_sigma / steps), first_sigma / 2)
    sigmas = torch.linspace(first_sigma, last_sigma, steps, dtype=torch.float64)
    return [first, *(-sigmas[1:].logit()).tolist(), math.inf]


def with_share_of_noise(half_logsnr: float, share: float) -> float:
    """Return the level whose sigma is that share of this level's."""
    return math.log((1 + math.exp(half_logsnr)) / share - 1)
