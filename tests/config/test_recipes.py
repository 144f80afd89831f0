"""What a command will train: the choice of a recipe, its formulas, and what a flag does to it."""

import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.synthetic import write_loss_network
from ddpm_trainer import load
from ddpm_trainer.cli.commands import COMMANDS
from ddpm_trainer.cli.help import meaning
from ddpm_trainer.config.formulas import Counts
from ddpm_trainer.config.given import TRAIN_SECTIONS, from_flags
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.recipe import choose_recipe, recipe_names, values_of, with_recipe
from ddpm_trainer.config.section import DERIVED, TRANSIENT, fields_of, without
from tests.helpers import assert_same_run, checkpoint, column, succeed, trainer_for
from tests.scenes import scene

FIELDS = fields_of(TRAIN_SECTIONS)
PAIRS = {"condition": "left", "condition_channels": 3}
LATENTS = {"vae": "vae", "vae_fingerprint": "0", "latent_stride": 8, "latent_mean": [0] * 4, "latent_std": [1] * 4}


def resolved(flags=None, *, side=64, channels=3, images=1000, on_cpu=True, found=None):
    """The settings of a new run on such data, without reading any."""
    options = from_flags({"data": "photos"} | (flags or {}))
    size = options.merged.flat.get("image_size", [side, side])
    options = options.with_found({"kind": "network", "image_size": size, "channels": channels} | (found or {}))
    asked = options.merged.flat
    choice = choose_recipe(ModelSpec(options.merged), images, None, on_cpu=on_cpu, perceptual=asked.get("perceptual"))
    options = with_recipe(options, asked.get("recipe", choice.name), Counts(images, images), None, on_cpu=on_cpu)
    settings = without(options.merged.flat, *options.merged.unmet_needs(TRAIN_SECTIONS))
    settings |= ModelSpec.of(options.merged).settings.flat
    return {key: value for key, value in settings.items() if TRANSIENT not in FIELDS[key].metadata}


@pytest.mark.parametrize(
    ("expected", "data"),
    [
        ("photo", {}),
        ("photo", {"side": 128, "on_cpu": False}),
        ("photo", {"images": 60, "flags": {"perceptual": True}}),
        ("mixture", {"flags": {"perceptual": False}}),
        ("photo", {"side": 32}),
        ("photo", {"side": 128, "channels": 1}),
        ("mixture", {"side": 28}),
        ("mixture", {"channels": 4}),
        ("mixture", {"side": 256, "found": LATENTS}),
        ("latent", {"side": 256, "found": LATENTS, "on_cpu": False}),
        ("mixture", {"side": 256, "found": LATENTS, "on_cpu": False, "flags": {"perceptual": False}}),
        ("plain", {"images": 79}),
        ("plain", {"side": 160}),
        ("plain", {"side": 256, "on_cpu": False}),
        ("plain", {"side": 256, "found": LATENTS | PAIRS}),
        ("pairs", {"found": PAIRS}),
        ("upscale", {"found": PAIRS | {"condition": "downscale:4"}}),
        ("upscale", {"found": PAIRS | {"condition": "downscale:4"}, "channels": 1, "flags": {"perceptual": False}}),
        ("pairs", {"found": PAIRS | {"condition": "downscale:4"}, "flags": {"perceptual": True}}),
        ("colour", {"found": PAIRS | {"condition": "grayscale"}}),
        ("plain-pairs", {"found": PAIRS, "channels": 1}),
    ],
)
def test_the_recipe_follows_the_task_the_images_and_the_device(expected, data):
    assert resolved(**data)["recipe"] == expected


@pytest.mark.parametrize("side", [32, 128])
@pytest.mark.parametrize("name", recipe_names())
def test_a_number_that_the_help_gives_as_the_default_is_what_every_recipe_gets(name, side):
    settings, train = resolved({"recipe": name}, side=side), COMMANDS["train"]
    stated = {
        key: float(match[1])
        for key in settings.keys() & train.fields().keys()
        if (match := re.search(r"Default: ([\d.]*\d)\.$", meaning(train, key)))
    }
    assert stated and stated == {key: settings[key] for key in stated}


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("name", recipe_names())
def test_spelling_out_any_value_of_a_recipe_changes_nothing(name, on_cpu):
    usual = resolved({"recipe": name}, on_cpu=on_cpu)
    flags = {key: value for key, value in usual.items() if DERIVED not in FIELDS[key].metadata}
    for key, value in flags.items():
        assert resolved({"recipe": name, key: value}, on_cpu=on_cpu) == usual, key
    own = values_of(name, on_cpu=on_cpu)
    assert all(usual[key] == own[key] for key in own.keys() & usual.keys() - {"image_size"})


@pytest.mark.parametrize(
    ("key", "value", "scaled_with_it"),
    [
        *((key, value, ()) for key, value in (("objective", "flow"), ("network", "unet"), ("batch_size", 7))),
        *((key, value, ()) for key, value in (("critic_loss", 0), ("patch_size", 4), ("mixture_clusters", 9))),
        *((key, value, ()) for key, value in (("dropout", 0.3), ("noise_shift", 2), ("mixture_first", False))),
        ("widths", [16, 256], ("lr",)),
        ("optimizer", "adamw", ("lr",)),
        ("sampler", "heun", ("eta", "restore_colour")),  # which only ddim has
    ],
)
def test_a_flag_changes_its_own_setting_alone(key, value, scaled_with_it):
    others = {"steps": 3000, "head_start": False}  # which falls away with another network
    usual, changed = resolved(others), resolved(others | {key: value})
    assert changed[key] == value and without(changed, key, *scaled_with_it) == without(usual, key, *scaled_with_it)


def test_another_objective_or_network_keeps_all_of_the_recipe_that_applies_to_it():
    ddpm, ddpm_unet = resolved({"objective": "ddpm"}), resolved({"network": "ddpm-unet"})
    assert ddpm["critic_loss"] == ddpm_unet["critic_loss"] == resolved()["critic_loss"] > 0
    assert ddpm["mixture_clusters"] and not ddpm.keys() & {"mixture_steps", "clamp_loss", "final_noise"}
    assert not ddpm_unet.keys() & {"mixture_clusters", "mixture_steps", "repa_loss"}


@pytest.mark.parametrize("flags", [{}, {"recipe": "photo"}])
def test_an_adaptive_optimizer_does_without_the_losses_that_need_a_rate_of_their_own(flags):
    settings = resolved({"optimizer": "prodigy"} | flags)
    assert settings["feature_loss"] and not settings["critic_loss"] and not settings["repa_loss"]


def test_what_scales_with_the_length_has_no_cliff():
    runs = [resolved({"minutes": 1.1**power, "head_start": False}, images=100) for power in range(60)]
    for shorter, longer in pairwise(runs):
        assert 1 <= longer["widths"][-1] / shorter["widths"][-1] <= 1.25
        assert 1 <= longer["loss_scale"] / shorter["loss_scale"] <= 1.25
    assert runs[0]["widths"] == [32, 32, 64] and runs[-1]["widths"] == [64, 64, 128]
    assert (runs[0]["loss_scale"], runs[-1]["loss_scale"]) == (1, 1.5)


@pytest.mark.parametrize(("images", "classes"), [(400, 0), (767, 0), (768, 8), (10_000, 32)])
def test_only_a_large_set_gets_hidden_classes_and_guidance_in_the_first_steps(images, classes):
    run = resolved(images=images)
    guidance = (2.5, [0.65, 0.851]) if classes else (1, [0, 1])
    assert (run["hidden_classes"], run["guidance"], list(run["guidance_interval"])) == (classes, *guidance)


def test_what_scales_with_the_side_has_no_cliff():
    runs = {side: resolved({"minutes": 2}, side=side) for side in range(32, 129)}
    assert {(run["recipe"], run["head_start"]) for run in runs.values()} == {("photo", True)}
    for key in ("noise_shift", "mixture_until", "final_noise", "loss_scale"):
        assert all(larger[key] == pytest.approx(smaller[key], rel=0.04) for smaller, larger in pairwise(runs.values()))
    small, usual = runs[32], runs[64]
    assert (small["loss_scale"], usual["loss_scale"], usual["mixture_until"], usual["final_noise"]) == (2, 1, 0.85, 0.4)
    for key in ("mixture_until", "final_noise"):  # averaging 2 x 2 pixels halves the noise against the signal
        assert small[key] / (1 - small[key]) == pytest.approx(usual[key] / (1 - usual[key]) / 2, rel=0.01)


@pytest.mark.parametrize("network", ["unet", "ddpm-unet", "transformer"])
@pytest.mark.parametrize("minutes", [4, 10])
def test_every_size_that_the_formulas_give_can_be_built(pictures, network, minutes, monkeypatch):
    monkeypatch.setattr("ddpm_trainer.training.preparation.time_steps", lambda *_: 1.0)
    run = trainer_for(data=str(pictures), network=network, minutes=minutes, batch_size=2)._run
    assert run.state.model(run.feed.peek()[0].batch)["loss"].isfinite()


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    path = tmp_path_factory.mktemp("photographs") / "scenes.npy"
    np.save(path, np.stack([scene(seed, (48, 48)) for seed in range(130)]))
    return f"train --data {path} --num-samples 0"


def test_offline_a_new_run_takes_a_recipe_without_a_download_and_says_so(photographs, capsys, refused):
    succeed(f"{photographs} --out run --steps 1 --batch-size 2")
    assert "Recipe: mixture, for want of the perceptual losses' network" in capsys.readouterr().out
    assert checkpoint("run")["settings"]["recipe"] == "mixture"
    for flags in ("--perceptual", "--recipe photo", "--feature-loss 1"):
        assert "need their network" in refused(f"{photographs} --out other {flags}")


def test_a_changed_recipe_does_not_reach_a_run_that_began_with_it(tiny, monkeypatch):
    tiny("--out whole --steps 4")
    tiny("--out broken --steps 4 --stop-at-step 2")
    monkeypatch.setattr("ddpm_trainer.config.given.own_values", lambda _: {"widths": [8, 8], "lr": 1.0})
    tiny("--out broken --steps 4")
    assert_same_run("whole", "broken")


def test_the_recipe_for_photographs_learns(photographs, capsys):
    """The frozen network has random weights here, so this shows that the whole recipe trains, and not how well."""
    command = f"{photographs} --loss-network {write_loss_network(Path('resnet'))} --no-head-start"
    succeed(f"{command} --out untrained --steps 1 --lr 1e-12")
    succeed(f"{command} --out run --steps 60")
    assert re.search("Recipe: photo, for images of 32 pixels", capsys.readouterr().out)
    assert column("run", "val/loss")[-1] < 0.7 * column("untrained", "val/loss")[-1]
    features, alignment = (column("run", name) for name in ("feature_loss", "repa_loss"))
    assert np.mean(features[-5:]) < 0.8 * np.mean(features[:5]) and np.mean(alignment[-5:]) < 0.5 * alignment[0]
    assert torch.isfinite(load("run").sample(2)).all()
