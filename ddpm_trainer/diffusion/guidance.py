"""Ways to steer sampling. Each wraps a denoiser in another, so each works with every sampler."""

from torch import Tensor

from ddpm_trainer.diffusion.process import Denoiser


def apply_guidance(
    strong: Denoiser, weak: Denoiser, weight: float, interval: tuple[float, float] = (0.0, 1.0)
) -> Denoiser:
    """Push away from `weak`. If that is unconditional, this is classifier-free guidance; if less trained, autoguidance.

    Ho and Salimans, 2022, arXiv 2207.12598, equation 6, where w = weight - 1; Karras et al., 2024, arXiv 2406.02507.
    The interval, on the noise coefficient, is from Kynkaanniemi et al., 2024, arXiv 2404.07724.
    """

    def denoise(noisy: Tensor, level: Tensor) -> Tensor:
        clean = strong(noisy, level)
        noise = float((-level[0]).sigmoid())  # a sampler keeps all its images at one level
        return weak(noisy, level).lerp(clean, weight) if interval[0] <= noise <= interval[1] else clean

    return strong if weight == 1 else denoise


def clip_to_pixels(inner: Denoiser) -> Denoiser:
    return lambda noisy, level: inner(noisy, level).clamp(-1, 1)


def inpaint(inner: Denoiser, known: Tensor, mask: Tensor) -> Denoiser:
    """Inpaint: where `mask` is 0 the clean image is `known`, and where it is 1 the network decides.

    A sampler then carries the known part through every level as the forward process would, which is the
    replacement method of Song et al., 2021, arXiv 2011.13456, appendix I.2.
    """
    return lambda noisy, level: known.lerp(inner(noisy, level), mask)
