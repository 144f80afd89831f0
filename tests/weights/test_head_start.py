"""The network that comes with the package, and the runs that begin from it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from benchmarks.synthetic import write_loss_network
from ddpm_trainer import load
from ddpm_trainer.config import head_start
from ddpm_trainer.config.toml import read_config
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.weights.head_start import FILE, fingerprint
from tests.config.test_recipes import LATENTS, PAIRS, resolved
from tests.helpers import ROOT, assert_same_run, checkpoint, column, succeed, trainer_for
from tests.scenes import scene

QUICK = {"recipe": "mixture", "mixture_clusters": 2, "head_start": True, "steps": 1, "batch_size": 4}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    path = tmp_path_factory.mktemp("scenes") / "scenes.npy"
    np.save(path, np.stack([scene(seed, (64, 64)) for seed in range(130)]))
    return path


@pytest.fixture(scope="module")
def photo(scenes, tmp_path_factory):
    network = write_loss_network(tmp_path_factory.mktemp("resnet") / "network")
    return f"train --data {scenes} --loss-network {network} --num-samples 0 --batch-size 4"


def test_the_file_is_small_holds_no_mixture_and_is_of_the_settings_that_rebuild_it():
    assert sum(path.stat().st_size for path in FILE.parent.iterdir()) < 10**7
    assert {name.partition(".")[0] for name in load_file(FILE)} == {"network", "critic", "projector"}
    rebuilt = resolved({"config": str(ROOT / "scripts/head_start.toml")})
    assert head_start.SETTINGS.items() <= rebuilt.items() and not rebuilt["head_start"]
    assert read_config(ROOT / "scripts/head_start.toml")["augment"] == 0


def test_a_new_run_has_its_weights_and_stores_their_fingerprint(photo, capsys):
    succeed(f"{photo} --out run --steps 1 --lr 1e-20 --critic-lr 1e-20")
    assert "from the head start" in capsys.readouterr().out
    saved = checkpoint("run")
    assert saved["settings"]["head_start_fingerprint"] == fingerprint()
    for name, tensor in load_file(FILE).items():
        torch.testing.assert_close(saved["model"][name], tensor.float())


@pytest.mark.parametrize("form", ["--image-size 64", "--image-size 32x44", "--image-size 96"])
def test_it_denoises_unseen_pictures_of_any_size_better_than_a_new_network(photo, form):
    for out, flag in (("head", ""), ("new", "--no-head-start")):
        succeed(f"{photo} --out {out} --steps 1 --lr 1e-20 {form} {flag}")
    assert column("head", "val/loss")[-1] < 0.8 * column("new", "val/loss")[-1]


def test_in_grey_it_is_the_colour_network_on_three_equal_colours(scenes):
    grey, colour = (trainer_for(data=str(scenes), channels=n, out=f"run{n}", **QUICK).model.network for n in (1, 3))
    views, time = torch.randn(2, 3, 64, 64), torch.tensor([300.0, 700.0])
    expected = colour(views.repeat_interleave(3, dim=1), time, Condition()).mean(1, keepdim=True)
    torch.testing.assert_close(grey(views, time, Condition()), expected, atol=1e-3, rtol=1e-3)


def test_a_run_resumes_exports_and_is_fine_tuned_without_the_file(photo, monkeypatch):
    train = f"{photo} --image-size 32 --steps 3 --hidden-classes 2"
    succeed(f"{train} --out whole")
    succeed(f"{train} --out run --stop-at-step 1")
    monkeypatch.setattr("ddpm_trainer.weights.head_start.FILE", Path("gone"))
    succeed(f"{train} --out run")
    assert_same_run("whole", "run")
    succeed(f"{photo} --from run --out tuned --steps 1 --lr 1e-20")
    tuned, base = (load(run).network.state_dict() for run in ("tuned", "run"))
    del base["embedding.hidden_classes.weight"]
    torch.testing.assert_close(tuned, base)
    succeed("export tuned --out exported")
    assert "head start" in Path("exported/README.md").read_text()


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        ({"flags": {"widths": [32, 64]}}, "needs --widths 48,64,128"),
        ({"flags": {"network": "transformer"}}, "needs --network unet"),
        ({"flags": {"objective": "edm"}}, "needs --objective flow"),
        ({"flags": {"clean_output": True}}, "cannot go with --clean-output"),
        ({"flags": {"mixture_clusters": 0}}, "needs a mixture"),
        ({"images": 10}, "needs a mixture"),
        ({"channels": 4}, "grey or colour"),
        ({"side": 512}, "up to 256 pixels"),
        ({"found": PAIRS}, "new grey or colour images"),
        ({"side": 256, "found": LATENTS}, "without --vae"),
    ],
)
def test_where_it_cannot_apply_it_falls_away_unless_it_was_typed(data, reason):
    flags = data.get("flags", {}) | {"recipe": "photo"}
    assert resolved(**data | {"flags": flags}) == resolved(**data | {"flags": flags | {"head_start": False}})
    with pytest.raises(TrainerError, match=reason):
        resolved(**data | {"flags": flags | {"head_start": True}})


def test_a_run_s_config_can_be_varied_and_its_model_grown(photo, scenes):
    succeed(f"{photo} --out run --steps 1 --image-size 32")
    succeed("train --config run/config.toml --out narrow --widths 16,16")
    settings = checkpoint("narrow")["settings"]
    assert not settings["head_start"] and "head_start_fingerprint" not in settings
    grown = trainer_for(
        data=str(scenes), from_="run", image_size=64, steps=1, out="grown", loss_network=settings["loss_network"]
    )
    for key in ("noise_shift", "mixture_until", "final_noise", "loss_scale"):
        assert grown.model.spec.settings.flat[key] == pytest.approx(resolved({"steps": 1})[key], abs=0.002)


def test_a_contradiction_is_refused_before_the_data_is_read(refused):
    assert "--head-start needs --depth 3" in refused("train --data missing --head-start --depth 1")


def test_a_gpu_gets_it_only_when_asked():
    assert not resolved(on_cpu=False)["head_start"]
    assert head_start.SETTINGS.items() <= resolved({"head_start": True}, on_cpu=False).items()
