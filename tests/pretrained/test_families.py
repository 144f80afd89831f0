"""Each family against its stock pipeline."""

import diffusers
import pytest
import torch

from ddpm_trainer import load
from tests.helpers import checkpoint, succeed, trainer_for
from tests.pretrained import pipelines, stock


def record_calls(unet):
    """Returns the list that gets the U-Net's tensors at each call, by name."""
    calls = []

    def record(module, arguments, keywords):
        given = dict(zip(["sample", "timestep", "encoder_hidden_states"], arguments, strict=False)) | keywords
        given |= given.pop("added_cond_kwargs", None) or {}
        calls.append({name: value for name, value in given.items() if isinstance(value, torch.Tensor)})

    unet.register_forward_pre_hook(record, with_kwargs=True)
    return calls


@pytest.mark.parametrize("family", pipelines.FAMILIES)
def test_the_denoiser_gets_the_stock_pipelines_arguments_and_draws_its_picture(bases, family):
    pipeline, model = diffusers.DiffusionPipeline.from_pretrained(bases[family]), load(bases[family])
    their_calls, our_calls = record_calls(pipeline.unet), record_calls(model.network)
    assert stock.difference(stock.theirs(pipeline), stock.ours(model)) < stock.ROUNDING

    theirs, ours = their_calls[0], our_calls[0]  # both guide in one call, and they have the negative first
    assert theirs.keys() == ours.keys() and ("time_ids" in theirs) == (family == "sdxl")
    assert theirs.pop("timestep") == ours["timestep"][0] == 999
    for name, tensor in theirs.items():
        wanted, negative = ours[name].chunk(2)
        torch.testing.assert_close(tensor, torch.cat([negative[:1], wanted[:1]]), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("family", pipelines.FAMILIES)
def test_full_dreambooth_with_the_text_encoders_moves_every_tensor_that_it_keeps(bases, quick, captioned, family):
    prior = f"--class-data {captioned} --class-prompt dog --condition-dropout 0"
    succeed(f"train --from {bases[family]} {quick} --out run --train-text-encoder --instance-prompt sks {prior}")
    before, saved = dict(load(bases[family]).named_parameters()), checkpoint("run")
    assert len(saved["opt"]["state"]) == len(saved["model"])  # each has had a gradient, or DDP would wait for it
    assert not any(torch.equal(before[name], each) for name, each in saved["model"].items() if each.ndim > 1)
    assert any("text_encoder_2" in name for name in saved["model"]) == (family == "sdxl")


def test_no_text_encoder_fetches_kernels_from_the_hub(bases, captioned):
    model = trainer_for(from_=str(bases["sdxl"]), data=str(captioned), out="run", steps=1).model
    assert not any(encoder.use_kernels for encoder in model.backbone.family.text_encoders.values())
