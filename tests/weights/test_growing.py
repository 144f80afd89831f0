import shutil

import pytest
import torch
import torch.nn.functional as F

from ddpm_trainer import load
from ddpm_trainer.networks.layers import SpatialGate, TokenStack
from ddpm_trainer.weights.build import resize_like
from tests.helpers import assert_same_run, checkpoint, succeed, write_pictures


def stack(grid):
    torch.manual_seed(0)
    return TokenStack(grid, width=16, embedding_width=8, depth=1, token_mixer="gate", dropout=0)


def test_positions_are_stretched_as_a_picture_and_a_gate_keeps_its_sums():
    small, large = stack((2, 3)), stack((4, 6))
    (gate,) = (module for module in small.modules() if isinstance(module, SpatialGate))
    with torch.no_grad():
        gate.weights.normal_()
    positions, sums = small.positions.T.reshape(1, 16, 2, 3), gate.weights.sum(2).unflatten(1, (2, 3))[None]
    resize_like(small, large)
    large.load_state_dict(small.state_dict())
    for stretched, before in ((large.positions.T, positions), (gate.weights.sum(2), sums)):
        torch.testing.assert_close(stretched, F.interpolate(before, (4, 6), mode="bilinear")[0].flatten(1))


@pytest.mark.parametrize(
    "flags", ["", "--network transformer --widths 16", "--network ddpm-unet --widths 8,16", "--condition grayscale"]
)
def test_a_run_goes_on_at_a_larger_size_from_its_weights_and_resumes_without_its_base(pictures, flags):
    train = f"train --data {pictures} --batch-size 4 --num-samples 1"
    succeed(f"{train} --out base --steps 3 {flags}")
    grow = f"{train} --from base --image-size 16x24 --steps 4"
    succeed(f"{grow} --out still --lr 1e-20")
    before, after = (load(out).network.state_dict() for out in ("base", "still"))
    kept = [name for name in before if before[name].shape == after[name].shape]
    assert len(kept) > 0.8 * len(before)
    torch.testing.assert_close([after[name] for name in kept], [before[name] for name in kept])

    succeed(f"{grow} --out whole")
    succeed(f"{grow} --out run --stop-at-step 2")
    succeed("train --config whole/config.toml --out again")
    shutil.rmtree("base")
    succeed(f"{grow} --out run")
    assert_same_run("whole", "run")
    assert_same_run("whole", "again")
    assert checkpoint("run")["settings"]["image_size"] == [16, 24]


def test_the_mixture_is_fitted_again_and_the_noise_follows_the_size(capsys):
    train = f"train --data {write_pictures('many', 150)} --batch-size 2 --num-samples 0 --steps 1 --held-out 0"
    succeed(f"{train} --out base --noise-shift 1.5")
    succeed(f"{train} --out new --image-size 96 --recipe mixture")
    succeed(f"{train} --out grown --image-size 96 --from base")
    torch.testing.assert_close(load("grown").mixture.mean, load("new").mixture.mean)
    assert "will decide layout" not in capsys.readouterr().err
    settings = checkpoint("grown")["settings"]
    assert (settings["noise_shift"], settings["mixture_first"], settings["optimizer"]) == (1.5 * 96 / 64, True, "muon")
    assert load("grown").sample(1).shape == (1, 3, 96, 96)

    succeed(f"{train} --data {write_pictures('few', 20)} --out of-few --image-size 16 --from base")
    assert checkpoint("of-few")["settings"]["mixture_clusters"] == 1


def test_a_network_that_fits_any_size_is_fine_tuned_as_at_its_own(pictures):
    train = f"train --data {pictures} --batch-size 2 --num-samples 0 --steps 1"
    succeed(f"{train} --out base --network ddpm-unet --widths 8,16")
    succeed(f"{train} --out larger --from base --image-size 16")
    assert checkpoint("larger")["settings"]["optimizer"] == "adamw"


@pytest.mark.parametrize(
    ("flags", "is_warned"),
    [("128 --steps 4999", True), ("128 --steps 5000", False), ("64 --steps 100", False), ("256 --epochs 20", True)],
)
def test_the_plan_warns_of_a_run_too_short_for_its_image_size(pictures, capsys, flags, is_warned):
    succeed(f"train --data {pictures} --batch-size 10 --dry-run --image-size {flags}")
    assert ("too few for this image size" in capsys.readouterr().err) == is_warned


def test_a_run_keeps_its_bases_data_and_way_of_reading_unless_it_is_told_otherwise(pictures, tiny, refused, capsys):
    reading = {"fit": "pad", "background": "#000000", "resize_filter": "nearest", "flip": True}
    tiny("--out base --steps 1 --fit pad --background black --resize-filter nearest --flip")
    grow = "train --from base --image-size 16 --steps 1 --batch-size 2 --num-samples 0"
    succeed(grow)
    assert f"--data {pictures}, --fit pad" in capsys.readouterr().out
    assert checkpoint("results/base-tuned")["settings"].items() >= (reading | {"data": str(pictures)}).items()
    succeed(f"{grow} --data {write_pictures('other', 4)} --no-flip --out told")
    assert checkpoint("told")["settings"].items() >= (reading | {"flip": False}).items()
    succeed("export base --allow-copies --out export")
    assert "Give --data" in refused("train --from export --out nowhere")


def test_a_run_keeps_its_bases_inputs(pictures, tiny, refused):
    tiny("--out colour --steps 1 --condition grayscale --no-crops")
    tiny(f"--out pairs --steps 1 --condition-data {write_pictures('inputs', 10)}")
    for base, key in (("colour", "crops"), ("pairs", "condition_data")):
        succeed(f"train --from {base} --data {pictures} --steps 1 --batch-size 2 --num-samples 0 --out {base}-2")
        assert checkpoint(f"{base}-2")["settings"][key] == checkpoint(base)["settings"][key]
    assert "as --condition-data" in refused("train --from pairs --data inputs --out other")
