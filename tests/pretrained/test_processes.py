"""Text-to-image runs on two accumulating processes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ddpm_trainer import load
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.diffusion.samplers import sample_ddim
from tests.helpers import assert_identical, checkpoint, column, rows, train_on_two_processes, trainer_for
from tests.pretrained import flow_pipelines, pipelines

CYCLES = """
group_lr = {text = 0.005}
[[phases]]
steps = 3
[[phases]]
steps = 3
train = ["unet"]
"""
SHAPES = [(12, 20), (16, 16), (20, 12)]
COMMON = {"batch_size": 4, "accumulate": 2, "num_samples": 0, "threads": 1, "lr": 0.02}


def subject(height, width):
    """A made-up subject in -1..1: a red and blue stripe in each square of 4x4 pixels."""
    stripe = torch.tensor([[1.0, -1, -1]] * 2 + [[-1.0, -1, 1]] * 2)
    return stripe.repeat(height, width // 4, 1).permute(2, 0, 1)


def error_of_samples(model, size):
    """The squared error, as a share of their energy, of what the model draws against the subject's latents."""
    wanted = model.codec.encode(subject(*size)[None], torch.zeros(1)).detach()
    denoise = model.objective.denoiser(model.predictor(Condition(captions=["zork"]), torch.tensor([False])))
    noise = torch.randn(wanted.shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        *_, drawn = sample_ddim(denoise, noise, model.objective.sampling_half_logsnrs(4), lambda step: noise)
    return float((drawn - wanted).square().sum() / wanted.square().sum())


def test_sdxl_takes_its_cycles_and_flux2_learns_a_subject_in_three_shapes_and_resumes_to_the_bit(bases):
    Path("cycles.toml").write_text(CYCLES)
    sdxl = {"from_": str(bases["sdxl"]), "data": pipelines.write_three_shapes("shapes"), "config": "cycles.toml"}
    sdxl |= COMMON | {"train_text_encoder": True, "lora_rank": 2, "lora_alpha": 8}
    Path("zork").mkdir()
    for size in SHAPES:
        Image.fromarray(np.uint8(127.5 * (subject(*size).permute(1, 2, 0) + 1))).save(f"zork/{size}.png")
    flux = {"from_": flow_pipelines.flux2_klein("klein", width=8), "data": "zork", "trigger_word": "zork"}
    flux |= COMMON | {"image_size": 16, "lora_rank": 8, "lr": 0.03, "steps": 40, "save_every": 38}
    flux |= {"lora_targets": "x_embedder,linear,proj_out,to_qkv_mlp_proj,to_out"}  # a random base needs its ends too
    runs = [sdxl | {"out": "cycles", "stop_at_step": stop} for stop in (4, 6)]
    runs += [flux | {"out": "whole"}, flux | {"out": "resumed", "resume": "whole/model-1.pt"}]
    output = train_on_two_processes(runs)

    trainer_for(**sdxl, out="alone").train()
    assert column("cycles", "loss") == pytest.approx(column("alone", "loss"), rel=1e-3)
    assert column("cycles", "lr/text")[::3] == [0.005, 0] and column("cycles", "lr/unet")[::3] == [0.02, 0.02]
    first, second = (checkpoint(f"cycles/model-{number}.pt")["model"] for number in (1, 2))
    assert all(torch.equal(first[key], second[key]) == key.startswith("text_encoder") for key in first)

    assert "in 3 buckets" in output and "2 process(es) on cpu x 2 micro-batch(es)" in output
    for part in ("step", "model", "ema", "opt"):
        assert_identical(checkpoint("whole")[part], checkpoint("resumed")[part])
    assert rows("whole")[38:] == rows("resumed")
    before, after = ([error_of_samples(model, size) for size in SHAPES] for model in (load("klein"), load("whole")))
    assert max(after) < 0.25 * min(before)
