import itertools

import pytest
import torch
from diffusers import DDPMScheduler

from ddpm_trainer import TrainerError
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.objectives import ObjectiveOptions
from ddpm_trainer.diffusion.objectives import Ddpm, Edm, Flow, build_objective
from ddpm_trainer.diffusion.process import add_noise, alpha_bars, alpha_sigma

CLEAN, EPSILON = torch.randn(2, 6, 3, 4, 4, generator=torch.Generator().manual_seed(0))


def flow(noise_shift=1.0, clamp_loss=False, huber_delta=0.0):
    return Flow(ObjectiveOptions(noise_shift=noise_shift, clamp_loss=clamp_loss, huber_delta=huber_delta))


def seen_and_wanted(objective, half_logsnr):
    a, b = objective.target_mix(half_logsnr)
    return *objective.precondition(add_noise(CLEAN, EPSILON, half_logsnr), half_logsnr), a * CLEAN + b * EPSILON


@pytest.mark.parametrize(
    ("ours", "theirs", "zero_snr"),
    [("linear", "linear", False), ("linear", "linear", True), ("cosine", "squaredcos_cap_v2", False)],
)
def test_ddpm_agrees_with_diffusers(ours, theirs, zero_snr):
    scheduler = DDPMScheduler(beta_schedule=theirs, rescale_betas_zero_snr=zero_snr)
    objective, timesteps = (
        Ddpm(alpha_bars(ours, 1000, zero_terminal_snr=zero_snr), "v"),
        torch.tensor([0, 1, 250, 700, 998, 999]),
    )
    noisy, times, target = seen_and_wanted(objective, objective.half_logsnrs[timesteps])
    assert times.tolist() == timesteps.tolist()
    torch.testing.assert_close(noisy, scheduler.add_noise(CLEAN, EPSILON, timesteps), atol=1e-4, rtol=0)
    torch.testing.assert_close(target, scheduler.get_velocity(CLEAN, EPSILON, timesteps), atol=1e-4, rtol=0)


def test_edm_is_table_1_of_its_paper():
    sigma = torch.tensor([0.002, 0.05, 0.5, 1, 9, 80]).reshape(-1, 1, 1, 1)
    x, total = CLEAN + sigma * EPSILON, (sigma**2 + 0.25).sqrt()
    noisy, _, target = seen_and_wanted(Edm(ObjectiveOptions()), -sigma.log().flatten())
    torch.testing.assert_close(noisy, x / total)
    torch.testing.assert_close(target, (CLEAN - 0.25 / total**2 * x) / (sigma * 0.5 / total), atol=1e-3, rtol=0)


def test_the_flow_shift_is_that_of_its_paper():
    plain, shifted = (
        alpha_sigma(torch.tensor(flow(noise_shift=shift).sampling_half_logsnrs(4)))[1].flatten() for shift in (1, 3)
    )
    torch.testing.assert_close(shifted, 3 * plain / (1 + 2 * plain))


@pytest.mark.parametrize(
    ("shift", "steps", "final_noise", "last"), [(1, 20, 0, 0.05), (2, 20, 0.12, 0.12), (1, 4, 0.12, 0.25)]
)
def test_the_last_step_starts_from_the_final_noise(shift, steps, final_noise, last):
    times = (
        alpha_sigma(torch.tensor(flow(noise_shift=shift).sampling_half_logsnrs(steps, final_noise)))[1]
        .flatten()
        .tolist()
    )
    assert len(times) == steps + 1 and [times[0], *times[-2:]] == pytest.approx([1, last, 0])


def penalty_of_estimates(objective, estimates, clean, half_logsnr):
    half_logsnr = torch.full([len(clean)], half_logsnr)
    (_, noise), clean = alpha_sigma(half_logsnr), clean.reshape(-1, 1, 1, 1)
    epsilon = torch.ones_like(clean)
    velocity = (add_noise(clean, epsilon, half_logsnr) - estimates) / noise
    return objective.errors(velocity, clean, epsilon, half_logsnr).mean()


def test_a_clamped_loss_forgives_only_overshoot_and_is_still_least_at_the_mean():
    def loss_and_slope(estimate, clean):
        estimate = torch.tensor(estimate, requires_grad=True)
        loss = penalty_of_estimates(flow(clamp_loss=True), estimate, torch.tensor(clean), 0.0)
        return loss.item(), torch.autograd.grad(loss, estimate)[0].item()

    assert loss_and_slope(-3.0, [-1.0]) == pytest.approx((0, 0), abs=1e-5)
    assert loss_and_slope(-3.0, [0.0]) == pytest.approx((4, -8))
    assert loss_and_slope(-0.75, [-1.0, -1.0, -1.0, 0.0])[1] == pytest.approx(0, abs=1e-5)


def test_the_huber_loss_is_linear_at_low_noise_and_squared_at_high_noise():
    def loss(error, half_logsnr):
        estimate = error * torch.tensor(-half_logsnr).sigmoid()
        return penalty_of_estimates(flow(huber_delta=0.2), estimate, torch.zeros(1), half_logsnr).item()

    assert loss(3.0, 3.0) == pytest.approx(2 * 0.2 * ((3**2 + 0.2**2) ** 0.5 - 0.2), rel=1e-3)
    assert loss(3.0, -7.0) == pytest.approx(9, rel=1e-3)


@pytest.mark.parametrize("prediction", ["noise", "clean", "v"])
def test_min_snr_weights(prediction):
    alpha_bar = alpha_bars("linear", 1000)
    objective, snr = Ddpm(alpha_bar, prediction, 5), (alpha_bar / (1 - alpha_bar)).float()
    expected = snr.clamp(max=5) / {"noise": snr, "clean": 1, "v": snr + 1}[prediction]
    torch.testing.assert_close(objective.weight(objective.half_logsnrs), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("timesteps", [2, 3, 20, 1000, 100_000])
def test_every_combination_is_finite_or_refused(timesteps):
    keys = ("prediction", "noise_schedule", "zero_terminal_snr", "min_snr")
    for choice in itertools.product(("noise", "clean", "v"), ("linear", "cosine", "sigmoid"), (False, True), (0, 5)):
        settings = ObjectiveOptions(objective="ddpm", timesteps=timesteps, **dict(zip(keys, choice, strict=True)))
        if settings.zero_terminal_snr and (settings.prediction == "noise" or settings.min_snr):
            with pytest.raises(TrainerError, match="zero-terminal-snr"):
                ModelSpec.of(Layer(settings.given() | {"kind": "own-network", "image_size": [8, 8], "channels": 1}))
            continue
        objective = build_objective(settings)
        half_logsnr = objective.training_half_logsnr(torch.linspace(0, 1, 6))
        assert (objective.weight(half_logsnr) * objective.errors(CLEAN, CLEAN, EPSILON, half_logsnr)).isfinite().all()
        assert objective.denoiser(lambda x, _: x)(EPSILON, half_logsnr).isfinite().all(), choice
