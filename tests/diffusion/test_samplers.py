"""Against a mixture of two Gaussians, whose denoiser, moments and probability flow are known exactly."""

import math
from typing import get_args

import pytest
import torch

from ddpm_trainer.config.objectives import SamplerName
from ddpm_trainer.core.randomness import normal_quantile
from ddpm_trainer.diffusion.guidance import apply_guidance, inpaint
from ddpm_trainer.diffusion.objectives import Ddpm, Edm, Flow
from ddpm_trainer.diffusion.process import alpha_sigma, noisy_std
from ddpm_trainer.diffusion.samplers import build_sampler
from ddpm_trainer.diffusion.schedules import alpha_bars

WEIGHTS, MEANS, DEVIATIONS = torch.tensor([[0.3, 0.7], [-0.6, 0.4], [0.15, 0.25]], dtype=torch.float64)
OBJECTIVES = {
    "flow": Flow(),
    "shifted flow": Flow(2),
    "edm": Edm(),
    "noise": Ddpm(alpha_bars("linear", 1000), "noise"),
    "clean": Ddpm(alpha_bars("sigmoid", 1000), "clean"),
    "v": Ddpm(alpha_bars("cosine", 1000, zero_terminal_snr=True), "v"),
}


def components(level):
    signal, noise = alpha_sigma(level)
    return signal, signal * MEANS, ((signal * DEVIATIONS) ** 2 + noise**2).sqrt()


def exact(noisy, level):
    signal, centres, spreads = components(level)
    posterior = (WEIGHTS.log() - spreads.log() - ((noisy - centres) / spreads) ** 2 / 2).softmax(3)
    return (posterior * (MEANS + signal * DEVIATIONS**2 / spreads**2 * (noisy - centres))).sum(3, keepdim=True)


def through(objective):
    """The denoiser that a perfectly trained network of this objective gives."""

    def denoise(noisy, level):
        (signal, noise), (a, b), clean = alpha_sigma(level), objective.target_mix(level), exact(noisy, level)
        return objective.denoiser(lambda *_: a * clean + b * (noisy - signal * clean) / noise)(noisy, level)

    return denoise


def distribution_function(noisy, level):
    _, centres, spreads = components(torch.full([len(noisy)], level, dtype=torch.float64))
    return (WEIGHTS * torch.special.ndtr((noisy - centres) / spreads)).sum(3)


def even_noise(count):
    return normal_quantile((torch.arange(count, dtype=torch.float64) + 0.5) / count).reshape(-1, 1, 1, 1)


def sample(name, denoise, levels, epsilon, eta=0.0):
    generator = torch.Generator().manual_seed(0)
    noisy = epsilon * noisy_std(torch.tensor([levels[0]]))

    def fresh(step):
        return torch.randn(noisy.shape, generator=generator, dtype=noisy.dtype)

    *_, last = build_sampler(name, eta)(denoise, noisy, levels, fresh)
    return last


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("sampler", get_args(SamplerName))
def test_each_sampler_reaches_the_moments_with_each_objective(sampler, objective):
    objective = OBJECTIVES[objective]
    steps = 250 if sampler in ("ancestral", "ddim", "euler") else 80
    drawn = sample(sampler, through(objective), objective.sampling_half_logsnrs(steps), even_noise(4000), eta=0.5)
    mean = (WEIGHTS * MEANS).sum()
    assert abs(drawn.mean() - mean) < 0.025
    assert abs(drawn.std() - ((WEIGHTS * (DEVIATIONS**2 + MEANS**2)).sum() - mean**2).sqrt()) < 0.02
    assert abs((drawn < -0.2).double().mean() - 0.3046) < 0.025


@pytest.mark.parametrize(
    ("sampler", "order"), [("euler", 1), ("ddim", 1), ("heun", 2), ("dpmpp-2m", 2), ("adams-bashforth", 2)]
)
def test_order_of_convergence(sampler, order):
    """In one dimension the probability flow keeps each point's quantile."""
    epsilon = even_noise(50)
    start = distribution_function(epsilon * noisy_std(torch.tensor([-3.0])), -3.0)

    def error(steps):
        end = sample(sampler, exact, torch.linspace(-3, 3, steps + 1, dtype=torch.float64).tolist(), epsilon)
        return (distribution_function(end, 3.0) - start).abs().mean()

    assert math.log2(error(100) / error(200)) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("steps", [1, 2, 7, 5000])
def test_any_step_count_is_finite_and_rises_strictly(objective, steps):
    levels = OBJECTIVES[objective].sampling_half_logsnrs(steps)
    assert levels == sorted(set(levels)) and levels[-1] == math.inf
    for sampler in get_args(SamplerName) if steps < 10 else ():
        assert sample(sampler, through(OBJECTIVES[objective]), levels, even_noise(8).float()).isfinite().all()


def test_guidance_extrapolates_inside_its_interval_only():
    denoise = apply_guidance(lambda x, _: x + 3, lambda x, _: x + 1, weight=2.5, interval=(0.2, 0.6))
    assert [denoise(torch.zeros(1), torch.tensor([level])).item() for level in (-2.0, 0.0, 2.0)] == [3, 6, 3]


def test_pinned_pixels_end_at_their_known_values():
    mask = torch.tensor([0.0, 1.0], dtype=torch.float64).reshape(2, 1, 1, 1)
    free, held = (
        sample("heun", denoise, Flow().sampling_half_logsnrs(10), even_noise(2))
        for denoise in (exact, inpaint(exact, torch.full_like(mask, 0.9), mask))
    )
    assert held.flatten().tolist() == pytest.approx([0.9, free[1].item()])
