"""Samplers: each carries a noisy image along rising levels, and needs nothing but a denoiser.

A sampler yields the image after each step, and the last one is the sample. Below, `time` is the noise coefficient,
in which the probability flow is d noisy / d time = (noisy - clean) / time, and `h` is a step's length in levels.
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


def sample_ddim(
    denoise: Denoiser, noisy: Tensor, levels: Sequence[float], fresh: FreshNoise, eta: float = 0.0
) -> Iterator[Tensor]:
    """Song, Meng and Ermon, 2020, arXiv 2010.02502, equations 12 and 16. First order.

    With eta = 1 this is ancestral sampling from DDPM's posterior (Ho et al., equation 7). With eta = 0 it is
    Euler's method, in flow matching's variables and in EDM's alike.
    """
    for index, (level, following) in enumerate(pairwise(levels)):
        renewed = eta**2 * -math.expm1(-2 * (following - level))
        noisy = _jump(noisy, _estimate(denoise, noisy, level), level, following, renewed, partial(fresh, index))
        yield noisy


def sample_dpmpp_2m(
    denoise: Denoiser, noisy: Tensor, levels: Sequence[float], fresh: FreshNoise, stochastic: bool = False
) -> Iterator[Tensor]:
    """Lu et al., 2022, arXiv 2211.01095: algorithm 2, or the midpoint form of their SDE solver. Second order.

    Both are a DDIM step toward the clean estimate as extrapolated to the middle of the step.
    """
    earlier, earlier_h = noisy, math.inf
    for index, (level, following) in enumerate(pairwise(levels)):
        clean, h = _estimate(denoise, noisy, level), following - level
        # No line can be drawn through an infinite level, so the steps at either end are first order.
        middle = clean + h / (2 * earlier_h) * (clean - earlier) if math.isfinite(h) else clean
        renewed = -math.expm1(-2 * h) if stochastic else 0.0
        noisy = _jump(noisy, middle, level, following, renewed, partial(fresh, index))
        earlier, earlier_h = clean, h
        yield noisy


def sample_heun(denoise: Denoiser, noisy: Tensor, levels: Sequence[float], fresh: FreshNoise) -> Iterator[Tensor]:
    """Karras et al., 2022, arXiv 2206.00364, algorithm 1, in `time`. Second order, at two evaluations a step."""
    for level, following in pairwise(levels):
        span = _time(following) - _time(level)
        velocity = _velocity(denoise, noisy, level)
        if following < math.inf:
            velocity = (velocity + _velocity(denoise, noisy + span * velocity, following)) / 2
        noisy = noisy + span * velocity
        yield noisy


def sample_adams_bashforth(
    denoise: Denoiser, noisy: Tensor, levels: Sequence[float], fresh: FreshNoise
) -> Iterator[Tensor]:
    """The two-step method for uneven steps, in `time`. Second order, at one evaluation a step."""
    earlier, earlier_span = noisy, math.inf
    for level, following in pairwise(levels):
        span = _time(following) - _time(level)
        velocity = _velocity(denoise, noisy, level)
        # Extrapolating far past the step before magnifies the network's errors, as on EDM's first steps.
        # After the last step nothing would remove them.
        reach = min(span / (2 * earlier_span), 1.0) if following < math.inf else 0.0
        noisy = noisy + span * (velocity + reach * (velocity - earlier))
        earlier, earlier_span = velocity, span
        yield noisy


def build_sampler(name: str, eta: float = 0.0) -> Sampler:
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


def _time(level: float) -> float:
    return 1 / (1 + math.exp(level)) if level < 700 else 0.0


def _estimate(denoise: Denoiser, noisy: Tensor, level: float) -> Tensor:
    return denoise(noisy, noisy.new_full((len(noisy),), level))


def _velocity(denoise: Denoiser, noisy: Tensor, level: float) -> Tensor:
    return (noisy - _estimate(denoise, noisy, level)) / _time(level)


def _jump(
    noisy: Tensor, clean: Tensor, level: float, following: float, renewed: float, fresh: Callable[[], Tensor]
) -> Tensor:
    """Remix `clean` at the following level, with the share `renewed` of the noise's variance drawn afresh."""
    epsilon = (noisy - _time(-level) * clean) / _time(level)
    if renewed:
        epsilon = math.sqrt(1 - renewed) * epsilon + math.sqrt(renewed) * fresh()
    return _time(-following) * clean + _time(following) * epsilon
