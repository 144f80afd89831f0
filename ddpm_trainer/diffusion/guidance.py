"""Ways to steer sampling. Each wraps a denoiser in another, so each works with every sampler."""

from collections.abc import Callable

import torch
from torch import Tensor

from ddpm_trainer.diffusion.process import Denoiser

Limit = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(guided estimate, strong estimate, noisy images) -> the guided estimate, perhaps reined in."""


def _unlimited(guided: Tensor, strong: Tensor, noisy: Tensor) -> Tensor:
    return guided


def apply_guidance(
    strong: Denoiser,
    weak: Denoiser,
    weight: float,
    interval: tuple[float, float] = (0.0, 1.0),
    limit: Limit = _unlimited,
) -> Denoiser:
    """Return a denoiser that extrapolates from `weak` through `strong`, wherever sigma lies in `interval`.

    If `weak` is unconditional, this is classifier-free guidance (Ho and Salimans, 2022, arXiv 2207.12598, equation 6,
    where w = weight - 1). If it is less trained, this is autoguidance (Karras et al., 2024, arXiv 2406.02507).
    The interval is from Kynkaanniemi et al., 2024, arXiv 2404.07724.
    """
    if weight == 1:
        return strong

    def denoise(noisy: Tensor, half_logsnr: Tensor) -> Tensor:
        clean = strong(noisy, half_logsnr)
        if not _is_within(interval, half_logsnr):
            return clean
        return limit(weak(noisy, half_logsnr).lerp(clean, weight), clean, noisy)

    return denoise


def apply_guidance_in_one_call(
    strong: Denoiser,
    both: Denoiser,
    weight: float,
    interval: tuple[float, float] = (0.0, 1.0),
    limit: Limit = _unlimited,
) -> Denoiser:
    """Return what `apply_guidance` does. `both` takes the images twice: for `strong`, and then for the weak one."""

    def denoise(noisy: Tensor, half_logsnr: Tensor) -> Tensor:
        if not _is_within(interval, half_logsnr):
            return strong(noisy, half_logsnr)
        clean, weak = both(torch.cat([noisy, noisy]), torch.cat([half_logsnr, half_logsnr])).chunk(2)
        return limit(weak.lerp(clean, weight), clean, noisy)

    return denoise


def guide_internally(
    full: Tensor, early: Tensor, half_logsnr: Tensor, weight: float, interval: tuple[float, float]
) -> Tensor:
    """Return a prediction that extrapolates from an early head's through the whole network's (arXiv 2512.24176).

    The clean image is affine in a prediction, so this is `apply_guidance` on the two heads' denoisers. It has no branch
    on the noise level, and so can be traced.
    """
    sigma = (-half_logsnr).sigmoid().reshape(-1, 1, 1, 1)
    is_within = (interval[0] <= sigma) & (sigma <= interval[1])
    return torch.where(is_within, early + weight * (full - early), full)


def _is_within(interval: tuple[float, float], half_logsnr: Tensor) -> bool:
    lowest_sigma, highest_sigma = interval
    if lowest_sigma <= 0 and highest_sigma >= 1:  # which spares a wait for the device
        return True
    sigma = float((-half_logsnr[0]).sigmoid())  # a sampler keeps all its images at one noise level
    return lowest_sigma <= sigma <= highest_sigma


def clip_to_pixels(inner: Denoiser) -> Denoiser:
    """Return a denoiser whose estimates are clamped to -1..1."""
    return lambda noisy, half_logsnr: inner(noisy, half_logsnr).clamp(-1, 1)


def inpaint(inner: Denoiser, known: Tensor, mask: Tensor) -> Denoiser:
    """Return a denoiser whose estimate is `known` where `mask` is 0, and the network's where it is 1.

    A sampler then carries the known part through every noise level as the forward process would, which is the
    replacement method of Song et al., 2021, arXiv 2011.13456, appendix I.2.
    """
    return lambda noisy, half_logsnr: known.lerp(inner(noisy, half_logsnr), mask)
