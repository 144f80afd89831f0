"""Samplers: each carries a noisy image along rising `half_logsnrs`, and needs nothing but a denoiser.

A sampler yields the image after each step, and the last one is the sample. With sigma as time, the probability flow
is d noisy / d sigma = (noisy - clean) / sigma. As in DPM-Solver, `h` is a step's length in `half_logsnr`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor

from ddpm_trainer.diffusion.process import Denoiser

FreshNoise = Callable[[int], Tensor]
"""The number of a step -> standard normal noise of the images' shape."""

Sampler = Callable[[Denoiser, Tensor, Sequence[float], FreshNoise], Iterator[Tensor]]
"""(denoiser, noisy images, half_logsnrs, fresh noise) -> the images after each step."""

_LARGEST_EXPONENT = 700  # math.exp overflows a little above this


def sample_ddim(
    denoise: Denoiser, noisy: Tensor, half_logsnrs: Sequence[float], fresh_noise: FreshNoise, eta: float = 0.0
) -> Iterator[Tensor]:
    """Sample by DDIM (Song, Meng and Ermon, 2020, arXiv 2010.02502, equations 12 and 16). First order.

    With eta = 1 this is ancestral sampling from DDPM's posterior (Ho et al., equation 7). With eta = 0 it is
    Euler's method, in flow matching's variables and in EDM's alike.
    """
    for step, (half_logsnr, next_half_logsnr) in enumerate(pairwise(half_logsnrs)):
        h = next_half_logsnr - half_logsnr
        clean = _estimate_clean(denoise, noisy, half_logsnr)
        fresh_share = eta**2 * -math.expm1(-2 * h)
        noisy = _ddim_step(noisy, clean, half_logsnr, next_half_logsnr, fresh_share, partial(fresh_noise, step))
        yield noisy


def gain_that_keeps_variance(variance: Tensor, sigma: Tensor, next_sigma: Tensor, eta: float) -> Tensor:
    """Return the linear denoiser under which one DDIM step gives Gaussian data exactly its right variance.

    DDIM takes the mean of all the clean images for the image itself, so a long step loses variance. With
    y = noisy / alpha = clean + s epsilon, that mean is y variance / (variance + s^2). The gain takes this factor's
    place, and tends to it as the step shrinks. Under the estimate `gain` y, the step is

        next y = (carried + (1 - carried) gain) y + fresh noise
    """
    power, next_power = ((each / (1 - each)).square() for each in (sigma, next_sigma))  # s^2
    old_noise = next_power * (1 - eta**2 * (1 - next_power / power))  # the part of next_power that is not fresh
    carried = (old_noise / power).sqrt()
    return (((variance + old_noise) / (variance + power)).sqrt() - carried) / (1 - carried)


def sample_dpmpp_2m(
    denoise: Denoiser,
    noisy: Tensor,
    half_logsnrs: Sequence[float],
    fresh_noise: FreshNoise,
    *,
    stochastic: bool = False,
) -> Iterator[Tensor]:
    """Sample by DPM-Solver++(2M) (Lu et al., 2022, arXiv 2211.01095, algorithm 2). Second order.

    With `stochastic` it is the midpoint form of their SDE solver. Both are a DDIM step toward the clean estimate as
    extrapolated to the middle of the step.
    """
    previous_clean = noisy  # a placeholder, which the infinite previous_h gives no weight
    previous_h = math.inf
    for step, (half_logsnr, next_half_logsnr) in enumerate(pairwise(half_logsnrs)):
        h = next_half_logsnr - half_logsnr
        clean = _estimate_clean(denoise, noisy, half_logsnr)
        # No line passes through an infinite half_logsnr, so the steps at either end are first order.
        midpoint = clean + h / (2 * previous_h) * (clean - previous_clean) if math.isfinite(h) else clean
        fresh_share = -math.expm1(-2 * h) if stochastic else 0.0
        noisy = _ddim_step(noisy, midpoint, half_logsnr, next_half_logsnr, fresh_share, partial(fresh_noise, step))
        previous_clean = clean
        previous_h = h
        yield noisy


def sample_heun(
    denoise: Denoiser, noisy: Tensor, half_logsnrs: Sequence[float], fresh_noise: FreshNoise
) -> Iterator[Tensor]:
    """Sample by Heun's method in sigma (Karras et al., 2022, arXiv 2206.00364, algorithm 1).

    Second order, at two evaluations a step.
    """
    for half_logsnr, next_half_logsnr in pairwise(half_logsnrs):
        d_sigma = _sigma(next_half_logsnr) - _sigma(half_logsnr)
        velocity = _velocity(denoise, noisy, half_logsnr)
        if next_half_logsnr < math.inf:
            next_velocity = _velocity(denoise, noisy + d_sigma * velocity, next_half_logsnr)
            velocity = (velocity + next_velocity) / 2
        noisy = noisy + d_sigma * velocity
        yield noisy


def sample_adams_bashforth(
    denoise: Denoiser, noisy: Tensor, half_logsnrs: Sequence[float], fresh_noise: FreshNoise
) -> Iterator[Tensor]:
    """Sample by the two-step Adams-Bashforth method for uneven steps, in sigma.

    Second order, at one evaluation a step.
    """
    previous_velocity = noisy  # a placeholder, which the infinite previous_d_sigma gives no weight
    previous_d_sigma = math.inf
    for half_logsnr, next_half_logsnr in pairwise(half_logsnrs):
        d_sigma = _sigma(next_half_logsnr) - _sigma(half_logsnr)
        velocity = _velocity(denoise, noisy, half_logsnr)
        # Extrapolating far past the step before magnifies the network's errors, as on EDM's first steps.
        # After the last step nothing would remove them.
        extrapolation = min(d_sigma / (2 * previous_d_sigma), 1.0) if next_half_logsnr < math.inf else 0.0
        noisy = noisy + d_sigma * (velocity + extrapolation * (velocity - previous_velocity))
        previous_velocity = velocity
        previous_d_sigma = d_sigma
        yield noisy


def build_sampler(name: str, eta: float = 0.0) -> Sampler:
    """Return the sampler that --sampler calls `name`. Only "ddim" uses `eta`."""
    samplers: dict[str, Sampler] = {
        "adams-bashforth": sample_adams_bashforth,
        "ancestral": partial(sample_ddim, eta=1.0),
        "ddim": partial(sample_ddim, eta=eta),
        "euler": sample_ddim,
        "heun": sample_heun,
        "dpmpp-2m": sample_dpmpp_2m,
        "dpmpp-2m-sde": partial(sample_dpmpp_2m, stochastic=True),
    }
    return samplers[name]


def _sigma(half_logsnr: float) -> float:
    return 1 / (1 + math.exp(half_logsnr)) if half_logsnr < _LARGEST_EXPONENT else 0.0


def _alpha(half_logsnr: float) -> float:
    return _sigma(-half_logsnr)


def _estimate_clean(denoise: Denoiser, noisy: Tensor, half_logsnr: float) -> Tensor:
    return denoise(noisy, noisy.new_full((len(noisy),), half_logsnr))


def _velocity(denoise: Denoiser, noisy: Tensor, half_logsnr: float) -> Tensor:
    """Return d noisy / d sigma of the probability flow."""
    return (noisy - _estimate_clean(denoise, noisy, half_logsnr)) / _sigma(half_logsnr)


def _ddim_step(
    noisy: Tensor,
    clean: Tensor,
    half_logsnr: float,
    next_half_logsnr: float,
    fresh_share: float,
    fresh_noise: Callable[[], Tensor],
) -> Tensor:
    """Remix `clean` at the next noise level, with `fresh_share` of the noise's variance sampled afresh."""
    epsilon = (noisy - _alpha(half_logsnr) * clean) / _sigma(half_logsnr)
    if fresh_share:
        epsilon = math.sqrt(1 - fresh_share) * epsilon + math.sqrt(fresh_share) * fresh_noise()
    return _alpha(next_half_logsnr) * clean + _sigma(next_half_logsnr) * epsilon
