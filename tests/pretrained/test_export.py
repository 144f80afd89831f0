from pathlib import Path

import diffusers
import pytest
import torch

from ddpm_trainer import load
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.recipe import own_values
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.diffusion.process import noisy_std
from ddpm_trainer.diffusion.samplers import build_sampler
from ddpm_trainer.pretrained.convert import to_pipeline
from ddpm_trainer.weights.build import build_model
from tests.helpers import names, succeed
from tests.pretrained import pipelines

SMALL = "--network ddpm-unet --widths 16,32 --attention-stages 1 --steps 5 --lr 3e-3"


def ours(model, sampler, half_logsnrs, generator, clip=False):
    """Takes its noise from the generator in the order that a diffusers pipeline does."""

    def fresh(_=0):
        return torch.randn(2, *model.noise_shape, generator=generator)

    denoise = model.objective.denoiser(model.predictor(Condition(), torch.tensor([False] * 2)))
    noisy = fresh() * noisy_std(torch.tensor(half_logsnrs[:1]))
    with torch.no_grad():
        *_, last = build_sampler(sampler)(
            (lambda *given: denoise(*given).clamp(-1, 1)) if clip else denoise, noisy, half_logsnrs, fresh
        )
    return last


def test_the_ddpm_recipe_maps_weight_for_weight():
    model = build_model(
        ModelSpec.of(Layer(own_values("ddpm") | {"kind": "network", "channels": 3, "attention_stages": [1]}))
    ).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.03)
    unet = to_pipeline(model).unet
    assert unet.num_parameters() == sum(each.numel() for each in model.parameters()) == 35_746_307
    images, time = torch.randn(1, 3, 32, 32), torch.tensor([417.0])
    torch.testing.assert_close(unet(images, time).sample, model.network(images, time, Condition()))


@pytest.mark.parametrize(
    "objective",
    [
        "--objective ddpm --prediction noise --noise-schedule linear",
        "--objective ddpm --prediction v --zero-terminal-snr --image-size 8x12",
        "--objective ddpm --prediction clean --noise-schedule sigmoid --timesteps 50 --channels 1",
        "--objective flow --noise-shift 2",
    ],
)
def test_a_stock_pipeline_draws_what_we_draw(tiny, objective):
    tiny(f"--out run {SMALL} {objective}")
    succeed("export run --format diffusers --out exported")
    model, pipeline = load("run"), diffusers.DiffusionPipeline.from_pretrained("exported")
    theirs = pipeline(2, torch.Generator().manual_seed(0), num_inference_steps=10, output_type="np").images
    flow = "flow" in objective
    half_logsnrs = (
        (-pipeline.scheduler.sigmas.double().logit()).tolist() if flow else model.objective.sampling_half_logsnrs(10)
    )
    drawn = ours(model, "euler" if flow else "ancestral", half_logsnrs, torch.Generator().manual_seed(0), clip=not flow)
    torch.testing.assert_close(
        (drawn / 2 + 0.5).clamp(0, 1), torch.tensor(theirs).permute(0, 3, 1, 2), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("sampler", "kind", "options"),
    [("ddim", "DDIMScheduler", {"clip_sample": False}), ("dpmpp-2m", "DPMSolverMultistepScheduler", {})],
)
def test_our_samplers_match_diffusers_on_an_imported_model(sampler, kind, options):
    model = load(pipelines.unconditional("base"))
    scheduler = getattr(diffusers, kind)(timestep_spacing="trailing", **options)
    scheduler.set_timesteps(20)
    theirs = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    for time in scheduler.timesteps:
        theirs = scheduler.step(model.network(theirs, time).sample.detach(), time, theirs).prev_sample
    drawn = ours(model, sampler, model.objective.sampling_half_logsnrs(20), torch.Generator().manual_seed(0))
    assert (drawn - theirs).abs().max() < 1e-4 * theirs.abs().max()


@pytest.mark.parametrize(
    "flags", ["", f"{SMALL} --class-conditional", f"{SMALL} --objective edm", f"{SMALL} --image-size 9"]
)
def test_what_diffusers_cannot_express_is_refused_with_the_recipe(tiny, refused, flags):
    tiny(f"--out run {flags} --steps 1")
    assert "--recipe ddpm" in refused("export run --format diffusers --out exported")
    assert names(".") == ["run"]


@pytest.mark.parametrize("weights", ["ema", "live"])
def test_safetensors_stand_alone(tiny, refused, weights, pictures):
    tiny("--out run --steps 9 --class-conditional --ema-power 0")
    succeed(f"export run --format safetensors --weights {weights} --out exported")
    assert torch.equal(
        load("exported").sample(2, label="odd"), load("run", ema=weights == "ema").sample(2, label="odd")
    )
    assert names("exported") == ["README.md", "model.safetensors", "samples.png"]
    assert str(pictures).encode() not in b"".join(path.read_bytes() for path in Path("exported").iterdir())
    assert "not an empty folder" in refused("export run --out exported")


def test_a_limit_on_the_size_of_files_ends_in_one_line(tiny, refused):
    resource = pytest.importorskip("resource")
    tiny(f"--out run {SMALL}")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100 * 1024, limits[1]))
    try:
        message = refused("export run --format diffusers --out exported")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write" in message and "File too large" in message
    assert [path.name for path in Path().iterdir()] == ["run"]
