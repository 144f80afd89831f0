"""The one forward process that every objective and sampler shares.

    noisy = alpha * clean + sigma * epsilon,    epsilon ~ N(0, I),    alpha + sigma = 1

A noise level is given as `half_logsnr` = log(alpha / sigma), which is DPM-Solver's lambda: -inf for pure noise and
+inf for a clean image. Any Gaussian diffusion is this process times a scale that depends on the noise level (Kingma
and Gao, 2023, arXiv 2303.00848), and that scale is left to the objective. In this form both ends are finite, so zero
terminal SNR and flow matching need no special case.

`half_logsnr` has shape [n], and images [n, channels, height, width].
"""

from collections.abc import Callable

from torch import Tensor

Denoiser = Callable[[Tensor, Tensor], Tensor]
"""(noisy images, half_logsnr) -> estimate of the clean images. Conditions are bound in beforehand."""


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
