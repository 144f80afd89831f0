"""A network that outputs the clean image, its early head, and the guidance away from that head."""

from dataclasses import replace

import pytest
import torch

from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.objectives import ObjectiveOptions
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.diffusion.guidance import apply_guidance
from ddpm_trainer.diffusion.objectives import build_objective
from ddpm_trainer.diffusion.process import add_noise
from ddpm_trainer.models.sampling import guided_denoiser, plan_samples
from tests.helpers import trainer_for

NETWORKS = [{"network": "unet"}, {"network": "transformer", "widths": "16", "patch_size": 3}]


def flows(**options):
    return [build_objective(ObjectiveOptions(noise_shift=1, clean_output=each, **options)) for each in (False, True)]


@pytest.mark.parametrize("options", [{}, {"clamp_loss": True, "huber_delta": 0.3}])
def test_a_clean_output_has_the_loss_and_the_denoiser_of_the_velocity_that_it_implies(options):
    clean, epsilon, output = torch.randn(3, 4, 1, 5, 5, dtype=torch.float64, generator=torch.manual_seed(0))
    sigma = torch.tensor([0.06, 0.3, 0.7, 0.99], dtype=torch.float64)
    half_logsnr = -sigma.logit()
    noisy = add_noise(clean, epsilon, half_logsnr)
    velocity = (noisy - output) / sigma[:, None, None, None]
    usual, of_clean = flows(**options)
    expected = usual.errors(velocity, clean, epsilon, half_logsnr)
    torch.testing.assert_close(of_clean.errors(output, clean, epsilon, half_logsnr), expected)
    torch.testing.assert_close(of_clean.denoiser(lambda *_: output)(noisy, half_logsnr), output)


def test_the_weight_of_a_clean_output_stops_rising_at_a_noise_of_one_twentieth():
    zeros = torch.zeros(3, 1, 1, 1)
    errors = flows()[1].errors(zeros + 1, zeros, zeros, -torch.tensor([0.1, 0.05, 0.001]).logit())
    assert errors.tolist() == pytest.approx([100, 400, 400], rel=1e-4)


def stirred(pictures, **flags):
    """A model of three token blocks and an early head, none of whose layers is zero, and a batch."""
    trainer = trainer_for(data=str(pictures), recipe="tiny", depth=3, early_head=True, **flags)
    torch.manual_seed(0)
    for parameter in trainer.model.network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return trainer.model, trainer._run.feed.peek()[0].batch


@pytest.mark.parametrize("flags", NETWORKS)
def test_the_early_head_reads_a_third_of_the_blocks_and_adds_half_of_its_loss_to_the_gradient(pictures, flags):
    model, batch = stirred(pictures, **flags)
    outputs = []
    model.network.register_forward_hook(lambda _, __, output: outputs.append(output))
    scalars = model(batch)
    names, parameters = zip(*model.network.named_parameters(), strict=True)
    of_early = torch.autograd.grad(scalars["early_loss"], parameters, retain_graph=True)
    reached = [name for name, gradient in zip(names, of_early, strict=True) if gradient.any()]
    assert {name.split(".")[2] for name in reached if ".blocks." in name} == {"0"} and "head.weight" not in reached

    (whole,), (early,) = (torch.autograd.grad(scalars[name], outputs, retain_graph=True) for name in scalars)
    torch.testing.assert_close(whole[1], early[1] / 2)
    # With the heads swapped, each has the loss that the other had.
    model.network.register_forward_hook(lambda _, __, output: output.flip(0))
    torch.testing.assert_close(list(model(batch).values()), [scalars["early_loss"], scalars["loss"]])


@pytest.mark.parametrize("flags", [{"clean_output": True, "mixture_clusters": 2}, {"objective": "edm"}])
def test_internal_guidance_is_guidance_between_the_denoisers_of_the_two_heads(pictures, flags):
    model, batch = stirred(pictures, mixture_first=False, **flags)
    sampling = model.spec.sampling.but(internal_guidance=2.5, guidance_interval=(0.3, 0.8), clip_sample=False)
    request = replace(plan_samples(model, 8, 0, sampling, ConditionRequest()), batch_size=8)
    full = model.objective.denoiser(model.predictor(Condition(), torch.zeros(8, dtype=torch.bool)))

    def early(*arguments):
        with model.network.register_forward_hook(lambda _, __, output: output.flip(0)):
            return full(*arguments)

    for sigma in (0.2, 0.5, 0.9):
        given = batch.images, -torch.full([8], sigma).logit()
        found = guided_denoiser(model, request, Condition(), 8)(*given)
        torch.testing.assert_close(found, apply_guidance(full, early, 2.5, (0.3, 0.8))(*given), atol=1e-4, rtol=0)
        assert torch.equal(found, full(*given)) == (sigma != 0.5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--internal-guidance 2", "needs a model with --early-head"),
        ("--early-head --network ddpm-unet", "--early-head needs --network unet or transformer"),
        ("--early-head --condition mask", "cannot go with input images"),
        ("--clean-output --objective edm", "--clean-output needs --objective flow"),
    ],
)
def test_mistakes(pictures, refused, flags, message):
    assert message in refused(f"train --data {pictures} {flags}")
