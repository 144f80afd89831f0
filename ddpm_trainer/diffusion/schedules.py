"""DDPM's noise schedules, as alpha_bar: the share of the variance that is signal, at each timestep."""

import math

import torch
from torch import Tensor

# Ho, Jain and Abbeel, 2020, arXiv 2006.11239, section 4.
_FIRST_BETA = 1e-4
_LAST_BETA = 0.02
_DDPM_TIMESTEPS = 1000

# Nichol and Dhariwal, 2021, arXiv 2102.09672, section 3.2.
_LARGEST_BETA = 0.999
_COSINE_OFFSET = 0.008  # their s

_SIGMOID_END = 3  # the sigmoid is taken from -3 to 3


def alpha_bars(schedule: str, timesteps: int, *, zero_terminal_snr: bool = False) -> Tensor:
    """Return alpha_bar at each timestep: [timesteps] float64, falling strictly."""
    time = torch.linspace(0, 1, timesteps + 1, dtype=torch.float64)
    match schedule:
        case "linear":
            betas = _linear_betas(timesteps)
        case "cosine":  # Nichol and Dhariwal, equation 17
            angle = (time + _COSINE_OFFSET) / (1 + _COSINE_OFFSET) * math.pi / 2
            betas = _betas_of(torch.cos(angle) ** 2)
        case "sigmoid":  # Jabri, Fleet and Chen, 2022, arXiv 2212.11972
            curve = torch.sigmoid(_SIGMOID_END - 2 * _SIGMOID_END * time)
            betas = _betas_of(curve - curve[-1])
        case _:
            raise ValueError(schedule)
    alpha_bar = (1 - betas).cumprod(0)
    return _with_zero_terminal_snr(alpha_bar) if zero_terminal_snr else alpha_bar


def _linear_betas(timesteps: int) -> Tensor:
    """Return the betas of Ho et al., which rise evenly over 1000 timesteps.

    For another count each 1 - beta is raised to 1000 / timesteps, which keeps the total noise. Multiplying beta
    by that ratio, as is common, passes 1 below 21 timesteps.
    """
    betas = torch.linspace(_FIRST_BETA, _LAST_BETA, timesteps, dtype=torch.float64)
    return 1 - (1 - betas) ** (_DDPM_TIMESTEPS / timesteps)


def _betas_of(curve: Tensor) -> Tensor:
    """Return the betas whose alpha_bar is proportional to `curve`, which is [timesteps + 1]."""
    return (1 - curve[1:] / curve[:-1]).clamp(max=_LARGEST_BETA)


def _with_zero_terminal_snr(alpha_bar: Tensor) -> Tensor:
    """Rescale a schedule to end at 0 and keep its first value (Lin et al., 2023, arXiv 2305.08891, algorithm 1)."""
    root = alpha_bar.sqrt()
    return ((root - root[-1]) * root[0] / (root[0] - root[-1])) ** 2
