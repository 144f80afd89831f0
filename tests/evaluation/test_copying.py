"""A run that learns six pictures by heart, and what each command makes of it."""

import contextlib
import csv
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ddpm_trainer import load
from ddpm_trainer.storage.standing import COPYING_SHARE
from tests.helpers import checkpoint, names, pixels, rows, succeed
from tests.scenes import scene

JOB = "--widths 16,32 --lr 0.012 --batch-size 16 --dropout 0 --augment 0 --num-samples 1 --sample-steps 4"


def write_scenes(folder, seeds):
    Path(folder).mkdir(exist_ok=True)
    for seed in seeds:
        scene(seed, (16, 16)).save(f"{folder}/{seed}.png")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder with `run` and its `data`, in which each picture has a darker twin, and what training said."""
    folder, said = tmp_path_factory.mktemp("copying"), io.StringIO()
    with contextlib.chdir(folder), contextlib.redirect_stderr(said):
        write_scenes("data", range(6))
        write_scenes("unseen", range(6, 12))
        for seed in range(6):
            scene(seed, (16, 16)).point(lambda value: value - 2).save(f"data/={seed}.png")
        succeed(f"train --data data --val-data unseen --out run {JOB} --steps 20 --save-every 10")
        succeed("train --out run --steps 220 --save-every 110 --keep 1")
    return folder, said.getvalue()


@pytest.fixture
def run(trained):
    shutil.copytree(trained[0], ".", dirs_exist_ok=True)
    return Path("run")


def last(run):
    return run / f"model-{checkpoint(run)['run']['milestone']}.pt"


def card(folder="exported"):
    return Path(folder, "README.md").read_text()


def errors_of_nearest(folder):
    """The root mean square error from each sample to its nearest picture: a measure that the product does not use."""
    real = np.stack([np.asarray(scene(seed, (16, 16))) for seed in range(6)])
    samples = np.stack([pixels(path) for path in sorted(Path(folder).glob("sample-*.png"))])
    return np.sqrt(np.square(samples[:, None] - real).mean((2, 3, 4))).min(1)


def forget_the_shares(run):
    for path in run.glob("*.pt"):
        saved = checkpoint(path)
        saved["run"]["copies"] = {}
        torch.save(saved, path)


def test_the_share_is_logged_warned_of_once_and_shown(run, trained, capsys):
    shares = [row["val/copies"] for row in rows(run) if "val/loss" in row]
    assert len(shares) == 4 and max(shares[:2]) < COPYING_SHARE and shares[-1] > 0.5
    assert len(re.findall("are copies of training images", trained[1])) == 1
    assert "The last milestone that does not copy is of step 20." in (run / "report.html").read_text()
    succeed("info run")
    assert f"{shares[-1]:.0%} of the samples at milestone 4; run/model-2.pt is the last" in capsys.readouterr().out


def test_keep_spares_the_last_milestone_before_copying(run):
    assert names(run, "model-*") == ["model-2.pt", "model-4.pt"]


def test_every_way_to_the_weights_takes_that_milestone_and_says_so(run, features, capsys):
    earlier = load(run / "model-2.pt").sample(2)
    assert capsys.readouterr().err == ""
    assert torch.equal(load(run).sample(2), earlier)
    for command in ("sample run --count 1 --out drawn", f"evaluate run --count 4 {features}", "export run --out e"):
        succeed(command)
    assert capsys.readouterr().err.count("Using model-2.pt, of step 20") == 4
    assert np.abs(pixels("drawn/sample-000000.png") - 255 * earlier[0].permute(1, 2, 0).numpy()).max() < 0.51
    assert json.loads((run / "evaluation/scores.json").read_text())["step"] == 20
    assert torch.equal(load("e").sample(2), earlier) and "copies its training images" not in card("e")


def test_a_named_checkpoint_is_sampled_with_a_warning_and_exported_only_if_that_is_allowed(run, refused, capsys):
    succeed(f"sample {last(run)} --count 32 --out drawn")
    assert "were copies of training images" in capsys.readouterr().err
    assert np.median(errors_of_nearest("drawn")) < 20
    assert "--allow-copies" in refused(f"export {last(run)} --out exported") and not Path("exported").exists()
    succeed(f"export {last(run)} --out exported --allow-copies")
    assert "**This model copies its training images.**" in card()
    assert float(re.search(r"copy a training image: ([\d.]+\d|\d)", card())[1]) > 0.5


def test_export_finds_copying_that_training_has_not_recorded(run, refused):
    forget_the_shares(run)
    succeed("export run --out exported")
    assert "weights of step 20" in card()
    for name in ("model-2.pt", "guide.pt"):
        (run / name).unlink(missing_ok=True)
    assert "no earlier weights" in refused("export run --out again")


def test_without_its_data_an_export_goes_by_the_record_or_is_refused(run, refused, monkeypatch):
    monkeypatch.setattr("ddpm_trainer.evaluation.lineage.with_latest_places", lambda saved, _: gone(saved))

    def gone(saved):
        return type(saved)(saved.flat | {"data": str(Path("gone").absolute())})

    succeed("export run --out exported")
    assert "Share of samples that copy a training image: 0" in card()
    assert "are copies" in refused(f"export {last(run)} --out no")
    forget_the_shares(run)
    assert "cannot be checked" in refused("export run --out no")
    succeed("export run --out unchecked --allow-copies")
    assert "has not been checked" in card("unchecked") and "Share of" not in card("unchecked")
    assert names("unchecked") == ["README.md", "model.safetensors"]
    succeed("export run --out moved --data data")
    assert "weights of step 20" in card("moved")
    assert "6 added" in refused("export run --out no --data unseen")


def test_a_fine_tune_that_still_draws_its_bases_pictures_is_refused(run, refused):
    succeed(f"train --from {last(run)} --data unseen --out tuned --steps 1 --num-samples 0")
    assert "are copies" in refused("export tuned --out exported")
    run.rename("moved")
    assert "cannot be checked for copies of its base's images" in refused("export tuned --out exported")


def test_a_fine_tune_is_watched_for_its_bases_pictures_and_remembers_them_when_the_base_is_gone(run, features, refused):
    for base, out in ((last(run), "tuned"), (run, "harmless")):
        succeed(f"train --from {base} --data unseen --out {out} --steps 1 --num-samples 1")
    succeed(f"evaluate tuned --count 16 --out scored {features}")
    scores = json.loads(Path("scored/scores.json").read_text())
    assert checkpoint("tuned")["run"]["copies"][1] > 0.5 and scores["base_copies"] > 0.5 and scores["copies"] == 0
    run.rename("moved")
    assert "are copies" in refused("export tuned --out no")
    succeed("export harmless --out exported")


def test_evaluate_searches_the_training_images_whatever_the_reference(run, features):
    succeed(f"evaluate {last(run)} --count 16 --reference unseen --out scored {features}")
    scores = json.loads(Path("scored/scores.json").read_text())
    assert scores["copies"] > 0.5 and scores["held_out_copies"] == 0 and scores["nearest"] < scores["held_out_nearest"]
    table = list(csv.DictReader(Path("scored/copies.csv").read_text().splitlines()))
    assert [row["kind"] for row in table] == ["sample"] * 16 + ["held out"] * 6
    assert np.mean([row["is_copy"] == "true" for row in table[:16]]) == scores["copies"]
    assert all(Path("data", row["nearest"]).exists() and not row["nearest"].startswith("=") for row in table)

    succeed(f"sample {last(run)} --count 16 --out drawn")
    for row in filter(lambda row: row["is_copy"] == "true", table):
        sample = pixels(f"drawn/sample-{int(row['name']):06}.png")
        errors = {path: np.square(sample - pixels(path)).mean() for path in Path("data").glob("[0-9].png")}
        assert row["nearest"].endswith(min(errors, key=errors.get).name)


def test_the_sheet_shows_the_most_suspect_sample_first_beside_its_original(features):
    write_scenes("real", range(20))
    write_scenes("drawn", range(20, 27))
    scene(7, (16, 16)).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save("drawn/mirrored.png")
    succeed(f"evaluate drawn --reference real --out scored {features}")
    assert json.loads(Path("scored/scores.json").read_text())["copies"] == 1 / 8
    sheet = pixels("scored/copies.png")[22::4, ::4]  # under its headings, it is enlarged 4 times
    assert (sheet[2:18, 2:18] == pixels("drawn/mirrored.png")).all()
    assert (sheet[2:18, 20:36] == pixels("real/7.png")).all()


def test_an_export_is_not_said_to_have_no_copies_if_its_images_are_unknown(run, features, capsys):
    succeed(f"export {last(run)} --out exported --allow-copies")
    succeed(f"evaluate exported --count 8 --reference unseen --out unknown {features}")
    assert "not checked for copies" in capsys.readouterr().err and names("unknown") == ["scores.json"]
    succeed(f"evaluate exported --count 8 --data data --out known {features}")
    unknown, known = (json.loads(Path(out, "scores.json").read_text())["copies"] for out in ("unknown", "known"))
    assert unknown is None and known > 0.5


def test_sample_draws_others_in_place_of_copies(run, features, monkeypatch, refused):
    def is_dark(_, samples):
        return samples.mean((1, 2, 3)) < threshold

    succeed(f"sample {last(run)} --count 20 --out all")
    before = np.stack([pixels(path) for path in sorted(Path("all").iterdir())])
    threshold = np.median(before.mean((1, 2, 3)))
    monkeypatch.setattr("ddpm_trainer.evaluation.lineage.Lineage.are_copies", is_dark)
    succeed(f"sample {last(run)} --count 20 --out new --no-copies")
    paths = sorted(Path("new").iterdir())
    after = np.stack(list(map(pixels, paths)))
    assert not is_dark(None, after).any() and ((after != before).any((1, 2, 3)) == is_dark(None, before)).all()

    index = int(is_dark(None, before).argmax())
    with Image.open(paths[index]) as replaced:
        succeed(f"sample {last(run)} --count 20 --out again --seed {replaced.text['seed']}")
    assert (pixels(f"again/{paths[index].name}") == after[index]).all()
    threshold = 256
    assert "only copies" in refused(f"sample {last(run)} --count 1 --batch-size 1 --out none --no-copies")


def test_one_picture_is_never_said_to_have_no_copies(features, refused, capsys):
    write_scenes("data", [0])
    for name in "abc":
        shutil.copy("data/0.png", f"data/{name}.png")
    succeed("train --recipe tiny --data data --out run --steps 2")
    assert "cannot be checked" in capsys.readouterr().err and "val/copies" not in rows("run")[-1]
    succeed(f"evaluate run --count 4 {features}")
    assert json.loads(Path("run/evaluation/scores.json").read_text())["copies"] is None
    assert "all one picture" in refused("export run --out exported")
