"""The one forward process that every objective and sampler shares.

    noisy = alpha * clean + sigma * epsilon,    epsilon ~ N(0, I),    alpha + sigma = 1

A noise level is given as `half_logsnr` = log(alpha / sigma), which is DPM-Solver's lambda: -inf for pure noise and
+inf for a clean image. Any Gaussian diffusion is this process times a scale that depends on the noise level (Kingma
and Gao, 2023, arXiv 2303.00848), and that scale is left to the objective. In this form both ends are finite, so zero
terminal SNR and flow matching need no special case.

`half_logsnr` has shape [n], and images [n, channels, height, width].
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Denoiser = Callable[[Tensor, Tensor], Tensor]
"""(noisy images, half_logsnr) -> estimate of the clean images. Conditions are bound in beforehand."""

# Ho, Jain and Abbeel, 2020, arXiv 2006.11239, section 4.
_FIRST_BETA = 1e-4
_LAST_BETA = 0.02
_DDPM_TIMESTEPS = 1000

# Nichol and Dhariwal, 2021, arXiv 2102.09672, section 3.2.
_LARGEST_BETA = 0.999
_COSINE_OFFSET = 0.008  # their s

_SIGMOID_END = 3  # the sigmoid is taken from -3 to 3


def alpha_sigma(half_logsnr: Tensor) -> tuple[Tensor, Tensor]:
    """Return alpha and sigma, each [n, 1, 1, 1] so that it multiplies images."""
    half_logsnr = half_logsnr.reshape(-1, 1, 1, 1)
    return half_logsnr.sigmoid(), (-half_logsnr).sigmoid()


def noisy_std(half_logsnr: Tensor) -> Tensor:
    """Return the standard deviation of a noisy image whose clean one has variance 1.

    Dividing by it gives DDPM's variance-preserving form.
    """
    alpha, sigma = alpha_sigma(half_logsnr)
    return (alpha**2 + sigma**2).sqrt()


def add_noise(clean: Tensor, epsilon: Tensor, half_logsnr: Tensor) -> Tensor:
    alpha, sigma = alpha_sigma(half_logsnr)
    return alpha * clean + sigma * epsilon


def clean_from(target: Tensor, mix: tuple[Tensor, Tensor], noisy: Tensor, half_logsnr: Tensor) -> Tensor:
    """Solve for the clean image, given target = a * clean + b * epsilon with (a, b) = mix.

    Noise, the clean image, v, velocity and EDM's output are all such targets, so this is the only conversion.
    """
    a, b = mix
    alpha, sigma = alpha_sigma(half_logsnr)
    return (b * noisy - sigma * target) / (b * alpha - a * sigma)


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
