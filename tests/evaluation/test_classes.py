"""Scores by class, and the usefulness of labelled samples."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ddpm_trainer.evaluation.usefulness import Labelled, gain_interval, measure_usefulness
from tests.helpers import noise_picture, succeed

COLOURS = {"blue": (0, 0, 150), "red": (150, 0, 0)}


def scores(folder):
    return json.loads(Path(folder, "scores.json").read_text())


def write_class(folder, colour, seeds, name="{}.png"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        pixels = np.asarray(noise_picture(seed)) // 3 + COLOURS[colour]
        Image.fromarray(pixels.astype(np.uint8)).save(Path(folder, name.format(seed)))


@pytest.fixture
def data():
    for number, colour in enumerate(COLOURS):
        write_class(f"data/train/{colour}", colour, range(100 * number, 100 * number + 8 + 4 * number))
        write_class(f"data/test/{colour}", colour, range(100 * number + 50, 100 * number + 54))


def clouds(seed, counts, centres=(-1, 1)):
    """Two unit Gaussians, whose best classifier is right 84.1% of the time."""
    labels = torch.arange(2).repeat_interleave(torch.tensor(counts))
    features = torch.randn(len(labels), 2, generator=torch.Generator().manual_seed(seed))
    features[:, 0] += torch.tensor(centres)[labels]
    return Labelled(features, labels)


def test_good_samples_come_near_the_best_accuracy_whatever_the_imbalance_and_mislabelled_ones_do_harm():
    real, test, before = clouds(0, (40, 40)), clouds(1, (1800, 600)), torch.get_rng_state()
    good = measure_usefulness(["a", "b"], real, clouds(2, (100, 25)), test)
    assert good["trained_on"]["synthetic"]["balanced_accuracy"] == pytest.approx(0.841, abs=0.03)
    assert min(good["trained_on"]["synthetic"]["recall"].values()) > 0.72  # unbalanced, the rare one would get 0.62
    assert [good["trained_on"][name]["images"] for name in ("real", "synthetic", "both")] == [80, 125, 205]
    by_seed = good["trained_on"]["real"]["by_seed"]
    assert len(set(by_seed)) == 5 and good["trained_on"]["real"]["deviation"] == pytest.approx(np.std(by_seed, ddof=1))

    bad = measure_usefulness(["a", "b"], real, clouds(2, (64, 64), centres=(1, -1)), test)
    assert bad["gain_interval"][0] < bad["gain"] < bad["gain_interval"][1] < -0.2
    assert max(bad["recognised"].values()) < 0.3 < 0.7 < min(good["recognised"].values())
    assert bad["trained_on"]["real"]["by_seed"] == pytest.approx(by_seed) and torch.equal(before, torch.get_rng_state())


def test_the_interval_of_a_gain_has_the_width_that_the_test_sets_size_gives():
    labels = torch.arange(2).repeat_interleave(torch.tensor([400, 100]))
    gains = torch.tensor([1.0, -1.0]).double().repeat(5, 250)  # the same for every seed
    half = 1.96 * (1 / 400 + 1 / 100) ** 0.5 / 2
    assert gain_interval(gains, labels) == pytest.approx([-half, half], rel=0.1)


def test_a_folder_of_classes_shows_which_class_is_wrong_and_which_copies(data, features, capsys):
    write_class("drawn/blue", "red", range(300, 306), "sample-{:06}.png")
    write_class("drawn/red", "red", [*range(100, 103), *range(310, 313)], "sample-{:06}.png")
    noise_picture(0).convert("1").save("drawn/red/sample-000100_mask.png")
    noise_picture(0, (30, 40)).save("drawn/grid.png")
    succeed(f"evaluate drawn --reference data --out out {features}")
    blue, red = (scores("out")["by_class"][name] for name in COLOURS)
    assert [(each["samples"], each["reference_images"]) for each in (blue, red)] == [(6, 12), (6, 16)]
    assert blue["frechet"] > 5 * red["frechet"] and (blue["copies"], red["copies"]) == (0, 0.5)
    usefulness = scores("out")["usefulness"]
    assert usefulness["recognised"] == {"blue": 0, "red": 1} and usefulness["test_images"] == 8
    assert usefulness["trained_on"]["real"] | {"images": 20, "balanced_accuracy": 1} == usefulness["trained_on"]["real"]
    said = capsys.readouterr()
    assert "recall of blue" in said.out
    assert "The test set needs more images" in said.err and "--held-out" not in said.err


def test_a_run_and_a_folder_of_its_samples_are_tested_on_what_the_run_held_out(data, tiny, features, refused, capsys):
    tiny("--data data/train --class-conditional --held-out 0.4 --out run --steps 2 --sample-steps 1")
    succeed(f"evaluate run --count 8 {features}")
    result = scores("run/evaluation")
    assert [result["by_class"][name]["samples"] for name in COLOURS] == [4, 4]
    trained = json.loads(Path("run/.data.json").read_text())["images"]
    assert (result["usefulness"]["trained_on"]["real"]["images"], result["usefulness"]["test_images"]) == (
        trained,
        20 - trained,
    )
    assert "Usefulness" in Path("run/report.html").read_text()
    assert "a larger --held-out" in capsys.readouterr().err

    succeed("sample run --per-class 4 --out drawn --grid")
    succeed(f"evaluate drawn --reference run --count 8 --out out {features}")
    assert scores("out")["usefulness"]["trained_on"]["real"] == result["usefulness"]["trained_on"]["real"]
    assert scores("out")["frechet"] == pytest.approx(result["frechet"], rel=1e-4)
    assert scores("out")["held_out_nearest"] == result["held_out_nearest"]

    # The generator has trained on some of these, and nothing says on which.
    succeed(f"evaluate drawn --reference data/train --out unsplit {features}")
    assert "usefulness" not in scores("unsplit") and "known to be held out" in capsys.readouterr().err
    assert "known to be held out" in refused(f"evaluate drawn --reference data/train --usefulness {features}")
    assert "is a run" in refused(f"evaluate run --reference run {features}")


@pytest.mark.parametrize("count", ["--per-class 4", "--count 8"])
def test_samples_keep_the_classes_of_their_table_even_if_no_folder_can_have_that_name(data, tiny, features, count):
    Path("data/train/red").rename("data/train/red: 50%")
    tiny("--data data/train --class-conditional --out run --steps 1 --sample-steps 1")
    succeed(f"sample run {count} --out drawn --grid")
    succeed(f"evaluate drawn --reference run --out out {features}")
    found = {name: (each["samples"], each["reference_images"]) for name, each in scores("out")["by_class"].items()}
    assert found == {"blue": (4, 8), "red: 50%": (4, 12)}
