"""DDPM's noise schedules, as alpha_bar: the share of the variance that is signal, at each timestep."""

import math

import torch
from torch import Tensor

_LARGEST_BETA = 0.999  # Nichol and Dhariwal, 2021, arXiv 2102.09672, section 3.2


def alpha_bars(schedule: str, timesteps: int, zero_terminal_snr: bool = False) -> Tensor:
    """[timesteps] float64, falling strictly."""
    time = torch.linspace(0, 1, timesteps + 1, dtype=torch.float64)
    match schedule:
        case "linear":
            betas = _linear_betas(timesteps)
        case "cosine":  # Nichol and Dhariwal, equation 17
            betas = _betas_of(torch.cos((time + 0.008) / 1.008 * math.pi / 2) ** 2)
        case "sigmoid":  # Jabri, Fleet and Chen, 2022, arXiv 2212.11972, from -3 to 3
            curve = torch.sigmoid(3 - 6 * time)
            betas = _betas_of(curve - curve[-1])
        case _:
            raise ValueError(schedule)
    result = (1 - betas).cumprod(0)
    if zero_terminal_snr:  # Lin et al., 2023, arXiv 2305.08891, algorithm 1
        root = result.sqrt()
        result = ((root - root[-1]) * root[0] / (root[0] - root[-1])) ** 2
    return result


def _linear_betas(timesteps: int) -> Tensor:
    """Ho, Jain and Abbeel, 2020, arXiv 2006.11239, section 4: 1e-4 to 0.02 over 1000 timesteps.

    For another count each 1 - beta is raised to 1000 / timesteps, which keeps the total noise. Multiplying beta
    by that ratio, as is common, passes 1 below 21 timesteps.
    """
    return 1 - (1 - torch.linspace(1e-4, 0.02, timesteps, dtype=torch.float64)) ** (1000 / timesteps)


def _betas_of(curve: Tensor) -> Tensor:
    return (1 - curve[1:] / curve[:-1]).clamp(max=_LARGEST_BETA)
