"""Against a mixture of two Gaussians, whose denoiser, moments and probability flow are known exactly."""

import math
from typing import get_args

import pytest
import torch

from ddpm_trainer.config.objectives import ObjectiveOptions
from ddpm_trainer.config.sampling import SamplerName
from ddpm_trainer.core.randomness import normal_quantile
from ddpm_trainer.diffusion.guidance import apply_guidance, inpaint
from ddpm_trainer.diffusion.objectives import Ddpm, Edm, Flow
from ddpm_trainer.diffusion.process import alpha_bars, alpha_sigma, noisy_std
from ddpm_trainer.diffusion.samplers import build_sampler, gain_that_keeps_variance

WEIGHTS, MEANS, STDS = torch.tensor([[0.3, 0.7], [-0.6, 0.4], [0.15, 0.25]], dtype=torch.float64)
FLOW = Flow(ObjectiveOptions(noise_shift=1, clamp_loss=False, huber_delta=0))
OBJECTIVES = {
    "flow": FLOW,
    "shifted flow": Flow(ObjectiveOptions(noise_shift=2, clamp_loss=False, huber_delta=0)),
    "edm": Edm(ObjectiveOptions()),
    "noise": Ddpm(alpha_bars("linear", 1000), "noise"),
    "clean": Ddpm(alpha_bars("sigmoid", 1000), "clean"),
    "v": Ddpm(alpha_bars("cosine", 1000, zero_terminal_snr=True), "v"),
}


def components(half_logsnr):
    alpha, sigma = alpha_sigma(half_logsnr)
    return alpha, alpha * MEANS, ((alpha * STDS) ** 2 + sigma**2).sqrt()


def exact(noisy, half_logsnr):
    alpha, centres, spreads = components(half_logsnr)
    posterior = (WEIGHTS.log() - spreads.log() - ((noisy - centres) / spreads) ** 2 / 2).softmax(3)
    return (posterior * (MEANS + alpha * STDS**2 / spreads**2 * (noisy - centres))).sum(3, keepdim=True)


def through(objective):
    """The denoiser that a perfectly trained network of this objective gives."""

    def denoise(noisy, half_logsnr):
        alpha, sigma = alpha_sigma(half_logsnr)
        a, b = objective.target_mix(half_logsnr)
        clean = exact(noisy, half_logsnr)
        return objective.denoiser(lambda *_: a * clean + b * (noisy - alpha * clean) / sigma)(noisy, half_logsnr)

    return denoise


def distribution_function(noisy, half_logsnr):
    _, centres, spreads = components(torch.full([len(noisy)], half_logsnr, dtype=torch.float64))
    return (WEIGHTS * torch.special.ndtr((noisy - centres) / spreads)).sum(3)


def even_noise(count):
    return normal_quantile((torch.arange(count, dtype=torch.float64) + 0.5) / count).reshape(-1, 1, 1, 1)


def sample(name, denoise, half_logsnrs, epsilon, eta=0.0):
    generator = torch.Generator().manual_seed(0)
    noisy = epsilon * noisy_std(torch.tensor([half_logsnrs[0]]))

    def fresh(step):
        return torch.randn(noisy.shape, generator=generator, dtype=noisy.dtype)

    *_, last = build_sampler(name, eta)(denoise, noisy, half_logsnrs, fresh)
    return last


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("sampler", get_args(SamplerName))
def test_each_sampler_reaches_the_moments_with_each_objective(sampler, objective):
    objective = OBJECTIVES[objective]
    steps = 250 if sampler in ("ancestral", "ddim", "euler") else 80
    samples = sample(sampler, through(objective), objective.sampling_half_logsnrs(steps), even_noise(4000), eta=0.5)
    mean = (WEIGHTS * MEANS).sum()
    assert abs(samples.mean() - mean) < 0.025
    assert abs(samples.std() - ((WEIGHTS * (STDS**2 + MEANS**2)).sum() - mean**2).sqrt()) < 0.02
    assert abs((samples < -0.2).double().mean() - 0.3046) < 0.025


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
def test_the_half_logsnrs_of_any_step_count_rise_strictly(objective, steps):
    half_logsnrs = OBJECTIVES[objective].sampling_half_logsnrs(steps)
    assert half_logsnrs == sorted(set(half_logsnrs)) and half_logsnrs[-1] == math.inf


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("steps", [1, 2, 7])
def test_very_few_steps_give_finite_samples(objective, steps):
    half_logsnrs = OBJECTIVES[objective].sampling_half_logsnrs(steps)
    for sampler in get_args(SamplerName):
        assert sample(sampler, through(OBJECTIVES[objective]), half_logsnrs, even_noise(8).float()).isfinite().all()


def test_guidance_extrapolates_inside_its_interval_only():
    denoise = apply_guidance(lambda x, _: x + 3, lambda x, _: x + 1, weight=2.5, interval=(0.2, 0.6))
    assert [denoise(torch.zeros(1), torch.tensor([half_logsnr])).item() for half_logsnr in (-2.0, 0.0, 2.0)] == [
        3,
        6,
        3,
    ]


def test_inpainting_ends_at_the_known_pixels():
    mask = torch.tensor([0.0, 1.0], dtype=torch.float64).reshape(2, 1, 1, 1)
    free, held = (
        sample("heun", denoise, FLOW.sampling_half_logsnrs(10), even_noise(2))
        for denoise in (exact, inpaint(exact, torch.full_like(mask, 0.9), mask))
    )
    assert held.flatten().tolist() == pytest.approx([0.9, free[1].item()])


@pytest.mark.parametrize("eta", [0, 0.5, 1])
@pytest.mark.parametrize("next_sigma", [0.6, 0.0])
def test_the_right_gain_keeps_a_gaussians_variance_over_a_long_step_that_the_mean_loses_it_in(eta, next_sigma):
    variance, sigma, next_sigma = torch.tensor([9.0, 0.85, next_sigma], dtype=torch.float64)
    # Two independent sources of unit variance, one to a column, so that a state's variance is its sum of squares.
    first, fresh = torch.eye(2, dtype=torch.float64)[:, None]
    noisy = ((1 - sigma) ** 2 * variance + sigma**2).sqrt() * first

    def variance_after(gain):
        levels = [-float(each.logit()) for each in (sigma, next_sigma)]
        (state,) = build_sampler("ddim", eta)(lambda x, _: gain * x / (1 - sigma), noisy, levels, lambda _: fresh)
        return float(state.square().sum())

    exact = float((1 - next_sigma) ** 2 * variance + next_sigma**2)
    assert variance_after(gain_that_keeps_variance(variance, sigma, next_sigma, eta)) == pytest.approx(exact)
    assert variance_after(variance / (variance + (sigma / (1 - sigma)) ** 2)) < 0.9 * exact
