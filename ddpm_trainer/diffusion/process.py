"""The one forward process that every objective and sampler shares.

    noisy = signal * clean + noise * epsilon,    epsilon ~ N(0, I),    signal + noise = 1

A *level* is log(signal / noise): -inf for pure noise and +inf for a clean image. Any Gaussian diffusion is this
process times a scale that depends on the level (Kingma and Gao, 2023, arXiv 2303.00848), and that scale is left to
the objective. In this form both ends are finite, so zero terminal SNR and flow matching need no special case.

Levels have shape [n] and images [n, channels, height, width].
"""

from collections.abc import Callable

from torch import Tensor

Denoiser = Callable[[Tensor, Tensor], Tensor]
"""(noisy images, levels) -> estimate of the clean images. Conditions are bound in beforehand."""


def alpha_sigma(level: Tensor) -> tuple[Tensor, Tensor]:
    """(signal, noise), shaped to multiply images."""
    level = level.reshape(-1, 1, 1, 1)
    return level.sigmoid(), (-level).sigmoid()


def noisy_std(level: Tensor) -> Tensor:
    """Of a noisy image whose clean one has variance 1. Dividing by it gives DDPM's variance-preserving form."""
    signal, noise = alpha_sigma(level)
    return (signal**2 + noise**2).sqrt()


def add_noise(clean: Tensor, epsilon: Tensor, level: Tensor) -> Tensor:
    signal, noise = alpha_sigma(level)
    return signal * clean + noise * epsilon


def clean_from(target: Tensor, mix: tuple[Tensor, Tensor], noisy: Tensor, level: Tensor) -> Tensor:
    """Solve for the clean image, given target = a * clean + b * epsilon with (a, b) = mix.

    Noise, the clean image, v, velocity and EDM's output are all such targets, so this is the only conversion.
    """
    (a, b), (signal, noise) = mix, alpha_sigma(level)
    return (b * noisy - noise * target) / (b * signal - a * noise)
