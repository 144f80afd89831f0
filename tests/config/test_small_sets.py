from pathlib import Path

import numpy as np
import pytest
import torch

from ddpm_trainer import load
from ddpm_trainer.config.data import UsageOptions, resolve_held_out_share
from tests.helpers import assert_same_run, checkpoint, column, pixels, succeed, trainer_for, write_pictures


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, "auto"),
        ({"augment": 0}, 0),
        ({"condition": "grayscale"}, 0),
        ({"objective": "ddpm", "network": "transformer"}, "auto"),
        ({"recipe": "tiny"}, 0),
    ],
)
def test_a_new_default_network_gets_adaptive_warps_unless_it_is_told_otherwise(pictures, flags, expected):
    spec = trainer_for(data=str(pictures), steps=1, **flags).model.spec
    assert spec.conditioning.augment == expected


@pytest.mark.parametrize(("images", "held_out"), [(49, 0), (50, 5), (100, 10), (499, 10), (5000, 100), (10**6, 1000)])
def test_something_is_held_out_from_fifty_images_up(images, held_out):
    share = resolve_held_out_share(UsageOptions(), images, has_own_split=False, has_inputs=False)
    assert images * share == pytest.approx(held_out)


@pytest.mark.parametrize("network", ["unet", "ddpm-unet --widths 8,16", "transformer --widths 16"])
def test_an_augmented_run_resumes_exactly_and_exports(pictures, network):
    train = f"train --data {pictures} --network {network} --steps 4 --batch-size 4 --num-samples 0 --augment 0.5"
    succeed(f"{train} --out whole")
    succeed(f"{train} --out run --stop-at-step 2")
    succeed("train --out run")
    assert_same_run("whole", "run")
    assert load("run").network.embedding.warps.weight.any()
    succeed("export run --out exported")
    torch.testing.assert_close(load("exported").sample(2), load("run").sample(2), atol=1e-4, rtol=0)


def test_an_augmented_run_exports_to_diffusers(pictures):
    job = "--network ddpm-unet --widths 8,16 --objective ddpm --steps 2 --num-samples 0 --augment 0.5"
    succeed(f"train --data {pictures} --out run {job}")
    succeed("export run --out exported --format diffusers")  # which compares the two networks' outputs
    assert Path("exported/unet/config.json").exists()


def test_a_mirror_is_trained_on_and_does_not_show_in_samples():
    images = np.full((4, 8, 8), 20, np.uint8)
    images[:, :, :4] = 235 - np.arange(4)[:, None, None]
    np.save("left.npy", images)

    def share_mirrored(flags):
        out = flags[2:6]
        succeed(f"train --data left.npy --out {out} --steps 250 --batch-size 16 --num-samples 0 --dropout 0 {flags}")
        left, right = load(out).sample(32).chunk(2, dim=3)
        return right.mean((1, 2, 3)).gt(left.mean((1, 2, 3))).float().mean()

    assert share_mirrored("--augment 0.5") == 0
    assert 0.2 < share_mirrored("--flip --augment 0") < 0.8


def test_the_held_out_loss_is_of_unwarped_images(tiny):
    for out, flags in (("plain", ""), ("warped", "--augment 0.5")):
        tiny(f"--out {out} --steps 1 --lr 1e-20 --held-out 0.4 {flags}")
    assert column("warped", "val/loss") == pytest.approx(column("plain", "val/loss"))
    assert column("warped", "loss") != pytest.approx(column("plain", "loss"))


def test_a_fine_tune_can_take_up_warps_and_leave_them_off_again(tiny):
    tiny("--out base --steps 3")
    tiny("--from base --out warped --steps 1 --lr 1e-20 --augment 0.2")
    tiny("--from warped --out plain --steps 1 --lr 1e-20 --augment 0")
    for out in ("warped", "plain"):
        torch.testing.assert_close(load(out).sample(2), load("base").sample(2), atol=1e-4, rtol=0)


def test_warps_are_refused_where_they_have_no_place(tiny, refused, pictures):
    tiny("--out base --steps 1")
    train = f"train --data {pictures} --out run --augment 0.1"
    assert "input images" in refused(f"{train} --condition grayscale")
    assert "LoRA" in refused(f"{train} --from base --lora-rank 2")
    assert not Path("run").exists()


def test_a_run_that_does_not_copy_is_not_warned(pictures, capsys):
    succeed(f"train --recipe tiny --data {pictures} --out run --steps 2 --batch-size 256 --num-samples 1")
    assert "copies" not in capsys.readouterr().err


def test_best_samples_the_milestone_with_the_lowest_held_out_loss(tiny, refused):
    data = write_pictures("few", 4)
    tiny(f"--data {data} --out run --steps 300 --save-every 50 --lr 0.02 --held-out 0.5 --keep-best")
    losses = [loss for loss in column("run", "val/loss") if loss]
    best = f"run/model-{1 + losses.index(min(losses))}.pt"
    assert checkpoint(best)["step"] < 300
    for source, out in (("run --best", "best"), (best, "named"), ("run", "newest")):
        succeed(f"sample {source} --count 1 --out {out}")
    chosen, named, newest = (next(Path(out).glob("*.png")) for out in ("best", "named", "newest"))
    assert pixels(chosen).tolist() == pixels(named).tolist() != pixels(newest).tolist()

    assert "run folder" in refused(f"sample {best} --best --out none")
    Path(best).unlink()
    assert "--keep-best" in refused("sample run --best --out none")
    tiny("--out unmeasured --steps 1")
    assert "--held-out" in refused("sample unmeasured --best --out none")


def test_best_finds_a_milestone_that_was_kept_as_the_guide(tiny, capsys):
    tiny("--out run --steps 5 --save-every 1 --lr 1e-20 --held-out 0.4 --keep 1")  # so the first is as good as any
    succeed("sample run --best --count 1 --out drawn")
    assert "guide.pt" in capsys.readouterr().out
