"""--augment auto: warps that follow the measured overfitting."""

import math
from pathlib import Path

import pytest
from safetensors.torch import load_file

from ddpm_trainer.data.warps import WarpControl
from ddpm_trainer.jobs.overfitting import MOST_PROBABILITY, TOLERATED, steer
from tests.helpers import ROOT, assert_same_run, checkpoint, column, finish, launch, succeed, write_pictures

MEMORISING = "--augment auto --held-out 0.5 --lr 0.02 --steps 220"


def probabilities(log_ratios, control=None, held_out_id=1):
    control = control or WarpControl()
    return [steer(control, ratio, held_out_id) or float(control.probability) for ratio in log_ratios]


@pytest.mark.parametrize("offset", [-1, 0, 2])
def test_held_out_images_that_are_merely_harder_or_easier_bring_no_warps(offset):
    assert probabilities([offset, offset - 0.1, offset, offset + TOLERATED / 4]) == [0] * 4


def test_other_held_out_images_are_not_taken_for_overfitting():
    control = WarpControl()
    assert probabilities([0, 0.1], control) + probabilities([3, 3], control, held_out_id=2) == [0] * 4
    assert float(control.overfitting) == pytest.approx(0.1, abs=1e-5)


def test_a_lora_does_not_warp_through_a_layer_that_may_be_untrained(tiny, refused, pictures):
    tiny("--out base --steps 1 --augment auto")
    tiny("--from base --out lora --steps 1 --lora-rank 2")
    assert checkpoint("lora")["settings"]["augment"] == 0
    succeed("sample lora --count 1 --out drawn")
    assert "LoRA" in refused(f"train --data {pictures} --from base --out other --lora-rank 2 --augment 0.1")


def test_warps_rise_to_their_ceiling_while_the_model_overfits_and_fall_away_after():
    rising = [0] + [TOLERATED + 0.1] * 20
    found = probabilities([*rising, math.nan, *[0] * 20])
    up, down = found[: len(rising)], found[len(rising) :]
    assert up == sorted(up) and 0 < up[1] < up[-1] == pytest.approx(MOST_PROBABILITY)
    assert down == sorted(down, reverse=True) and down[0] == up[-1] and down[-1] == 0


def test_a_memorising_run_gets_warps_whatever_its_milestones_and_stops(tiny):
    flags = f"--data {write_pictures('few', 4)} {MEMORISING}"
    tiny(f"--out whole {flags}")
    assert column("whole", "val/overfitting")[-1] > TOLERATED and column("whole", "val/augment")[-1] > 0
    for stop in ("--stop-at-step 100", "--stop-at-step 150", ""):
        tiny(f"--out run {flags} {stop}")
    assert_same_run("whole", "run")

    tiny(f"--out fixed {flags} --augment 1e-9 --save-every 70")
    tiny(f"--out other {flags} --save-every 70")
    assert column("other", "loss") == column("whole", "loss")
    assert column("fixed", "loss")[:100] == column("whole", "loss")[:100]
    assert sum(column("fixed", "loss")[-20:]) < sum(column("whole", "loss")[-20:])  # warped images are harder

    succeed("export whole --out exported --allow-copies")
    assert not any("warp_control" in name for name in load_file(Path("exported/model.safetensors")))


def test_two_processes_steer_as_one_does(tiny):
    flags = f"--data {write_pictures('few', 4)} {MEMORISING} --steps 110"
    tiny(f"--out one {flags}")
    finish(launch(f"{ROOT / 'train.py'} --recipe tiny --num-samples 0 --out two {flags}", processes=2))
    one, two = (float(checkpoint(out)["model"]["warp_control.probability"]) for out in ("one", "two"))
    assert one > 0 and two == pytest.approx(one, abs=0.03)


def test_without_held_out_images_it_says_that_it_cannot_measure_and_they_may_come_later(tiny, capsys):
    tiny("--out run --steps 2 --augment auto --stop-at-step 1")
    assert "there are none" in capsys.readouterr().err
    tiny(f"--out run --val-data {write_pictures('more', 3, first=50)}")
    assert column("run", "val/augment")[-1] == 0


def test_another_word_is_refused(refused, pictures):
    assert "Bad --augment, 'always'" in refused(f"train --data {pictures} --augment always")
