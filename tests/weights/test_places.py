"""Finding a base or an autoencoder that has moved, or that only someone else's machine had."""

import shutil
from pathlib import Path

import pytest
import torch

from ddpm_trainer import TrainerError, load
from tests.export.test_card import run_snippet
from tests.helpers import succeed
from tests.models.test_latents import autoencoder
from tests.pretrained import pipelines


@pytest.fixture(autouse=True)
def another_machine(monkeypatch):
    """Each test has a cache of its own, and gets an empty one by calling this."""

    def another_machine():
        shutil.rmtree("cache", ignore_errors=True)

    monkeypatch.setenv("DDPM_TRAINER_CACHE", str(Path("cache").absolute()))
    return another_machine


NEEDS = {
    "base": (pipelines.unconditional, "--from needed --lora-rank 2"),
    "vae": (autoencoder, "--vae needed"),
}


@pytest.mark.parametrize("key", NEEDS)
def test_an_export_works_at_home_and_its_receiver_says_once_where_their_copy_is(
    key, tiny, refused, another_machine, pictures, features
):
    write, flags = NEEDS[key]
    write("needed")
    write("another", seed=1)
    tiny(f"{flags} --steps 2 --sample-steps 2 --out run")
    succeed("export run --out exported --no-pictures")
    expected = load("run").sample(2)
    assert torch.equal(load("exported").sample(2), expected)

    another_machine()
    shutil.move("needed", "theirs")
    message = refused("sample exported --out drawn")
    assert ", needed. " in message and f"--{key} PATH" in message and "train" not in message
    assert "another is not the" in refused(f"sample exported --{key} another --out drawn")
    assert "needs its" in refused(f"sample exported --{key} exported --out drawn")
    assert torch.equal(load("exported", **{key: Path("theirs")}).sample(2), expected)
    tiny("--from exported --steps 1 --out tuned")

    for command in ("sample --count 1", f"evaluate --count 4 --reference {pictures} {features}", "export"):
        another_machine()
        name, _, options = command.partition(" ")
        succeed(f"{name} exported {options} --{key} theirs --out by-{name}")

    another_machine()
    shutil.move("theirs", "exported/needed")
    assert torch.equal(run_snippet()["images"][0], expected[0])


def test_a_receiver_names_a_single_file_its_configs_and_another_autoencoder(tiny, another_machine):
    pipelines.single_file(pipelines.sd_1("sd"), "sd_1", "sd.safetensors")
    pipelines.autoencoder().save_pretrained("better")
    flags = "--from sd.safetensors --base-config sd --vae better --instance-prompt sks --image-size 16"
    tiny(f"{flags} --lora-rank 2 --steps 1 --sample-steps 2 --out run")
    succeed("export run --out exported --no-pictures")
    expected = load("run").sample(prompt="sks")
    assert torch.equal(load("exported").sample(prompt="sks"), expected)
    another_machine()
    for name in ("sd.safetensors", "sd", "better"):
        shutil.move(name, "exported")
    assert torch.equal(run_snippet()["images"], expected)
    assert torch.equal(load("exported").sample(prompt="sks"), expected)


@pytest.mark.parametrize("flags", ["", "--from first --lora-rank 2"])
def test_a_finished_run_finds_its_moved_autoencoder_by_a_flag_or_after_one_launch(tiny, refused, flags):
    autoencoder("vae")
    tiny("--vae vae --steps 1 --out first")
    tiny(f"{flags} --vae vae --steps 2 --save-every 1 --sample-steps 2 --out run")
    expected = load("run/model-1.pt").sample(2)
    shutil.move("vae", "moved")
    assert "launch train once with its new --vae" in refused("sample run --out drawn")
    succeed("sample run --vae moved --autoguidance 2 --count 1 --out drawn")
    succeed("train --out run --vae moved")
    assert torch.equal(load("run/model-1.pt").sample(2), expected)
    succeed("export run --out exported --no-pictures")
    assert torch.equal(load("exported").sample(2), load("run").sample(2))
    tiny("--from first --vae moved --steps 1 --out tuned")


def test_a_place_is_refused_for_a_model_that_needs_none(tiny, refused):
    tiny("--steps 1 --out run")
    assert "--base does not apply" in refused("sample run --base other --out drawn")
    with pytest.raises(TrainerError, match="not trained with a --vae"):
        load("run", vae="other")
