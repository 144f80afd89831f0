"""The caches, and the precision of the base."""

import copy
from collections import Counter

import diffusers
import pytest
import torch
import transformers

from ddpm_trainer import load
from ddpm_trainer.models.codecs import Autoencoder
from ddpm_trainer.pretrained.precision import precision_for
from tests.helpers import checkpoint, column, succeed, trainer_for
from tests.pretrained import pipelines, stock


@pytest.fixture
def job(bases, captioned):
    places = {"from_": str(bases["sdxl"]), "data": str(captioned), "cache_dir": "cache", "out": "run"}
    return places | {"batch_size": 2, "steps": 3, "lora_rank": 2, "lr": 0.02, "num_samples": 0}


@pytest.fixture
def calls():
    """Counts the calls of any autoencoder's encoder and of any text encoder."""
    counts = Counter()
    kinds = {diffusers.models.autoencoders.vae.Encoder: "vae", transformers.CLIPTextModel: "text"}

    def count(module, inputs):
        counts.update([kinds[type(module)]] if type(module) in kinds else [])

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield counts


def test_with_the_caches_a_step_calls_no_encoder_and_has_the_same_loss(job, calls):
    job |= {"flip": True, "condition_dropout": 0.5, "class_data": job["data"], "class_prompt": "toy"}
    trainer = trainer_for(**job, stop_at_step=2)
    assert {name.partition(".")[0] for name, _ in trainer.model.named_parameters()} == {
        "network"
    }  # nothing else goes to the device
    calls.clear()
    trainer.train()
    assert not calls
    trainer_for(**job).train()
    assert not calls["vae"]  # nor does a resume encode the images again

    calls.clear()
    trainer_for(**job | {"out": "uncached"}, cache_latents=False, cache_text=False).train()
    assert calls["vae"] == 3 and column("run", "loss") == pytest.approx(column("uncached", "loss"), rel=1e-4)


@pytest.mark.parametrize(
    ("setting", "plan", "cache"),
    [
        ("--shift 1", "images encoded at each step, because of --shift; captions once", "--cache-latents"),
        ("--shuffle-tags", "images encoded once; captions at each step, because of --shuffle-tags", "--cache-text"),
        ("--train-text-encoder", "captions at each step, because of --train-text-encoder", "--cache-text"),
    ],
)
def test_the_plan_names_what_rules_a_cache_out(bases, quick, capsys, refused, setting, plan, cache):
    command = f"train --from {bases['sd_1']} {quick} {setting} --dry-run"
    succeed(command)
    assert plan in capsys.readouterr().out
    assert f"{cache} cannot go with {setting.split()[0]}" in refused(f"{command} {cache}")


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_only_the_frozen_denoiser_and_text_encoders_are_in_half_precision(job, precision, dtype):
    job |= {"steps": 1, "train_text_encoder": True}
    trainer = trainer_for(**job, base_precision=precision)
    family = trainer.model.backbone.family
    assert {(each.requires_grad, each.dtype) for each in trainer.model.parameters()} == {
        (True, torch.float32),
        (False, dtype),
    }
    assert family.pipeline.vae.dtype == torch.float32 and trainer._run.config.launch.mixed_precision == precision
    trainer.train()
    saved = checkpoint("run")
    assert {each.dtype for name, each in (saved["model"] | saved["ema"]).items() if "lora" in name} == {torch.float32}
    trainer_for(**job | {"out": "full"}).train()
    assert column("run", "loss") == pytest.approx(column("full", "loss"), rel=0.03)


@pytest.mark.parametrize(
    ("device", "ampere", "named", "expected"),
    [
        ("cuda", True, None, "bf16"),
        ("cuda", False, None, "fp16"),
        ("cuda", True, "fp16", "fp16"),
        ("cuda", True, "no", "fp32"),
        ("cpu", False, "bf16", "fp32"),
    ],
)
def test_the_default_precision_suits_the_card_and_gives_way_to_the_users(monkeypatch, device, ampere, named, expected):
    monkeypatch.setattr("ddpm_trainer.pretrained.precision.is_ampere_or_later", lambda device: ampere)
    assert precision_for(torch.device(device), named) == expected


def test_an_image_that_a_gpu_has_no_room_to_decode_is_decoded_in_tiles(monkeypatch):
    def out_of_memory(latents):
        raise torch.OutOfMemoryError

    vae, latents = pipelines.autoencoder(8).requires_grad_(False), torch.randn(1, 4, 60, 12)
    whole = Autoencoder(vae, 2).decode(latents)
    monkeypatch.setattr(vae, "decode", out_of_memory)
    tiled = Autoencoder(vae, 2).decode(latents)
    assert 0 < (tiled - whole).abs().mean() < 0.2 * whole.std()


def test_very_many_captions_are_cached_only_on_request(job, monkeypatch):
    monkeypatch.setattr("ddpm_trainer.jobs.text_to_image._MOST_CAPTIONS_CACHED_BY_DEFAULT", 3)
    specs = [trainer_for(**job, **given, dry_run=True).model.spec for given in ({}, {"cache_text": True})]
    assert [spec.conditioning.text.cache_text for spec in specs] == [False, True]


def test_a_copy_for_timing_shares_the_encoders_that_are_off_the_device(job):
    model = trainer_for(**job).model
    ours, copied = (each.backbone.family.pipeline for each in (model, copy.deepcopy(model)))
    assert copied.unet is not ours.unet and next(copied.vae.parameters()) is next(ours.vae.parameters())


def test_another_autoencoder_replaces_the_pipelines_own(bases, quick, refused):
    torch.manual_seed(1)
    other = pipelines.autoencoder()
    other.save_pretrained("other")
    for out, flag in (("own", ""), ("run", "--vae other")):
        succeed(f"train --from {bases['sd_1']} {quick} --lora-rank 1 --lr 1e-12 --out {out} {flag}")
    assert column("run", "loss") != column("own", "loss")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(bases["sd_1"], vae=other)
    assert stock.difference(stock.ours(load("run")), stock.theirs(pipeline)) < stock.ROUNDING
    assert "its scaling_factor is 0.18215" in refused(f"train --from {bases['sdxl']} {quick} --vae other")
