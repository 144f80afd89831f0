import json
import re
from dataclasses import replace
from pathlib import Path
from statistics import mean

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.race import __main__ as race
from benchmarks.race import admission, judges, pace
from benchmarks.race.entrants import Entrant, read_entrants
from benchmarks.race.peers import PEERS
from benchmarks.race.peers.base import Stopwatch
from benchmarks.race.sets import OwnImages
from benchmarks.race.summary import plot, tabulate
from tests.helpers import ROOT, pixels, write_pictures

ROWS = race.read_rows(ROOT / "benchmarks/race/results-cpu.jsonl")


def test_every_entrant_has_its_stored_results():
    assert {(row["key"], row["minutes"]) for row in ROWS} == {
        (entrant.key, moment) for entrant in read_entrants() for moment in entrant.moments
    }


def made_up_row(name, tool, minutes, seconds, distance, **changes):
    """A row whose distance by DINOv2 is ten times that by the classifier."""
    scores = {"classifier": {"frechet": distance}, "dinov2": {"frechet": 10 * distance}}
    usual = {"images": "fashion", "samples": 1000, "cores": 2, "finished": True}
    return {"name": name, "tool": tool, "minutes": minutes, "seconds": seconds} | scores | usual | changes


def points_of(axes, marker, hollow=False):
    chosen = [line for line in axes.lines if line.get_marker() == marker]
    chosen = [line for line in chosen if (line.get_markerfacecolor() == "white") == hollow]
    return [line.get_xydata().tolist() for line in chosen]


def test_the_plot_has_means_seeds_and_hollow_points():
    ours = "ddpm-trainer"
    left_out = [
        made_up_row("ddpm-trainer, autoguided", ours, 1, 60, 1),
        made_up_row("few samples", "diffusers", 1, 60, 1, samples=50),
        made_up_row("one core", "diffusers", 1, 60, 1, cores=1),
    ]
    rows = [
        made_up_row(ours, ours, 4, 240, 10),
        made_up_row(ours, ours, 1, 30, 20),
        made_up_row(ours, ours, 1, 90, 40),
        made_up_row("peer", "diffusers", 2, 120, 80, finished=False),
        made_up_row(ours, ours, 1, 60, 7, images="tiles"),
    ]
    figure = plot(rows + left_out)
    charts = {axes.get_title(): axes for axes in figure.axes}
    by_classifier = charts["Fashion-MNIST, Classifier features"]
    assert points_of(by_classifier, "o") == [[[1, 30], [4, 10]], [[2, 80]]]
    assert points_of(by_classifier, ".") == [[[0.5, 20], [1.5, 40]], [[4, 10]], [[2, 80]]]
    assert points_of(by_classifier, "o", hollow=True) == [[[2, 80]]]
    assert points_of(charts["Fashion-MNIST, DINOv2 features"], "o") == [[[1, 300], [4, 100]], [[2, 800]]]
    assert points_of(charts["Colour tiles, Classifier features"], "o") == [[[1, 7]]]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [ours, "peer"]
    assert plot(left_out) is None


def test_the_plot_of_the_stored_results_shows_our_first_minute():
    seeds = [row for row in ROWS if row["key"].startswith("fashion/ddpm-trainer/1min")]
    expected = [mean(row["seconds"] for row in seeds) / 60, mean(row["classifier"]["frechet"] for row in seeds)]
    (line,) = [line for line in plot(ROWS).axes[0].lines if line.get_label() == "ddpm-trainer"]
    assert line.get_xydata()[0].tolist() == pytest.approx(expected)


def test_our_entrant_is_trained_drawn_and_scored_once(fashion, features, monkeypatch, capsys):
    options = {"recipe": "tiny", "steps": 3, "num_samples": 0}
    entrant = Entrant("ddpm-trainer", "ddpm-trainer", "fashion", 1, cores=1, samples=8, options=options)
    monkeypatch.setattr(race, "read_entrants", lambda *_: [entrant, replace(entrant, images="tiles")])
    monkeypatch.setattr(race, "usable_cores", lambda: 1)
    monkeypatch.setattr(judges, "_DINOV2", features.removeprefix("--features "))
    monkeypatch.setattr(judges, "_FEWEST_REFERENCES", 20)
    for _ in range(2):
        race.main(["fashion/", "--results", "results.jsonl", "--work", "work"])

    (row,) = race.read_rows(Path("results.jsonl"))
    assert (row["key"], row["steps"], row["widths"], row["batch_size"]) == (entrant.key, 3, [16, 16], 8)
    assert tabulate([row]) in capsys.readouterr().out
    drawn = np.load(f"work/{entrant.key}/1.npy")
    assert drawn.shape == (8, 28, 28, 1)
    assert (drawn[0, ..., 0] == pixels(min(Path(f"work/{entrant.key}/drawn").glob("*.png")))).all()
    for name in judges.JUDGES:  # three steps draw little but noise
        real = judges.judge(name, fashion.pixels[:8], "fashion", Path("work").absolute())
        assert row[name]["frechet"] > real["frechet"]


def test_the_race_takes_any_set_with_a_test_split(features, monkeypatch, capsys):
    write_pictures("pets/train", 8)
    write_pictures("pets/test", 8, first=8)
    options = {"recipe": "tiny", "steps": 3, "num_samples": 0}

    def our_entrant_made_small(*arguments):
        return [replace(read_entrants(*arguments)[0], cores=1, samples=6, options=options)]

    monkeypatch.setattr(race, "read_entrants", our_entrant_made_small)
    monkeypatch.setattr(admission, "_FEWEST_IMAGES", 8)
    monkeypatch.setattr(judges, "_DINOV2", features.removeprefix("--features "))
    race.main(["--data", "pets", "--image-size", "32", "--results", "results.jsonl", "--work", "work"])

    (row,) = race.read_rows(Path("results.jsonl"))
    assert (row["key"], row["steps"], row["dinov2"]["copies"]) == ("pets-32/ddpm-trainer/2min-seed0", 3, 0)
    assert "| Distance | Precision | Recall | Coverage | Copies | Colour |" in capsys.readouterr().out
    first_sample = np.load(f"work/{row['key']}/2.npy")[0]
    assert (pixels(Path("work/pets-32.png"))[-34:-2, 2:34] == first_sample).all()
    assert [axes.get_title() for axes in plot([row | {"cores": 2, "samples": 300}]).axes] == [
        "pets-32, DINOv2 features"
    ]


def test_a_set_that_cannot_be_raced_is_refused_before_any_training(monkeypatch, capsys):
    def refusal(data):
        with pytest.raises(SystemExit):
            race.main(["--data", data, "--results", "results.jsonl", "--work", "work"])
        return capsys.readouterr().err

    monkeypatch.setattr(admission, "_FEWEST_IMAGES", 8)
    monkeypatch.setattr(Entrant, "train", lambda *_: pytest.fail("it has begun to train"))
    assert "has 60 and 0" in refusal(str(write_pictures("unsplit", 60)))
    assert "missing" in refusal("missing.zip")
    for first, folder in enumerate(["pets/train", "pets/test", "other/pets/train", "other/pets/test"]):
        write_pictures(folder, 8, first=8 * first)
    admission.admit(OwnImages(Path("pets").absolute(), 64), [], Path("work"))
    assert "Other images have been raced as pets-64" in refusal("other/pets")
    for path in Path("pets").rglob("*.png"):
        Image.open(path).convert("L").save(path)
    assert "needs colour images" in refusal("pets")


def test_the_pace_counts_the_steps_of_every_turn(fashion, monkeypatch, capsys):
    # A turn this short is one step of ours, and one timed step of the peer's. Both clocks are then replaced.
    peers_turn = pace.peers_turn
    monkeypatch.setattr(pace, "peers_turn", lambda *arguments: (peers_turn(*arguments)[0], 2.0))
    monkeypatch.setattr(pace, "seconds_in_steps", lambda _: 1.0)
    pace.main(["--turns", "2", "--minutes", "1e-9"])
    output = capsys.readouterr().out
    assert re.findall(r"saved at step (\d+)", output) == ["1", "2"]
    assert output.endswith("Steps a second: ours 2.00, diffusers, tuned 0.50; a ratio of 4.00\n")


@pytest.mark.parametrize("sampler", ["ddpm", "ddim", "sde-dpmsolver++"])
def test_a_peer_trains_and_gets_twenty_evaluations(sampler, tmp_path):
    write_pictures("pets", 8)
    images = OwnImages(Path("pets"), 6)  # a side that its U-Net cannot halve twice
    options = {"widths": [8, 8, 8], "layers": 1}
    entrant = Entrant("small", "diffusers", images, 1e-6, samples=3, sampler=sampler, options=options)
    entrant.train(tmp_path, "cpu")
    calls = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(type(module).__name__)):
        drawn, facts = entrant.draw(1e-6, tmp_path, "cpu")
    assert drawn.shape == (3, 6, 6, 3) and facts["steps"] == 2 and calls.count("UNet2DModel") == 20


def test_the_gan_trains_on_a_cpu_and_leaves_torch_as_it_was(tmp_path):
    write_pictures("pets", 8)
    images = OwnImages(Path("pets"), 64)
    (entrant,) = [each for each in read_entrants("photographs", images) if each.tool == "lightweight-gan"]
    switches = (torch.cuda.is_available, torch.Tensor.cuda, torch.nn.Module.cuda)
    peer = PEERS[entrant.tool](images, entrant.options | {"batch_size": 2}, "cpu")
    first = peer.model["live"].out_conv.weight.clone()
    peer.train(Stopwatch([1e-9], tmp_path), tmp_path)

    live, average = (peer.model[name].out_conv.weight for name in ("live", "average"))
    assert 0 < (average - live).norm() < (first - live).norm() / 5  # the average has forgotten the random weights
    assert peer.draw(3, entrant.sampler).shape == (3, 3, 64, 64)
    assert (torch.cuda.is_available, torch.Tensor.cuda, torch.nn.Module.cuda) == switches
    assert not Path("models").exists()


def test_times_from_two_machines_are_not_mixed(tmp_path, capsys):
    (results := tmp_path / "results.jsonl").write_text(stored := json.dumps(ROWS[0] | {"machine": "an abacus"}))
    with pytest.raises(SystemExit):
        race.main(["tiles/", "--results", str(results), "--work", str(tmp_path)])
    assert "another machine, an abacus" in capsys.readouterr().err and results.read_text() == stored
