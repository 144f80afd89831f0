import json
import multiprocessing
import os
import re
import time
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pytest

from benchmarks.gpu.__main__ import main
from benchmarks.gpu.parts import PARTS
from benchmarks.gpu.recipe_race import FOLDER, RIVALS, find_rivals, race_recipes
from benchmarks.gpu.trial import Part, Trial
from benchmarks.gpu.worker import Worker
from benchmarks.race.sets import OwnImages, open_set
from tests.benchmarks.output import table
from tests.config.test_recipes import LATENTS, resolved


def rehearse(*flags):
    with patch.dict(os.environ):
        status = main(["--out", "trial", "--device", "cpu", "--seconds", "3000", *flags])
    return status, [json.loads(line) for line in Path("trial/results.jsonl").read_text().splitlines()]


def test_a_rehearsal_passes_in_every_kind_of_part_and_names_what_it_skips(capsys):
    only = "machine|32 px fp32 eager|captured with|against|resume captured|sampling|peer den|several|quality|recipes"
    kinds = {part.name: getattr(part.work, "func", part.work) for part in PARTS}
    assert {kind for name, kind in kinds.items() if re.search(only, name)} == set(kinds.values())
    rivals = ["64px-compiled-captured", "64px-clean-guided", "256px-latent"]
    status, rows = rehearse("--only", only, "--minutes", "0.004", "--rivals", *rivals)
    assert status == 0 and {row["part"] for row in rows if "skipped" in row} == {"machine"}, rows

    last_of = {row["part"]: row for row in rows}
    assert last_of["captured against eager"]["same_bits"] and last_of["kill and resume captured"]["same_bits"]
    assert last_of["several processes"]["processes"] == 2 and any(row.get("critic") for row in rows)
    assert last_of["sampling"]["images_per_second"] > 0 and last_of["quality"]["frechet"] > 0
    for name in ("step 32 px fp32 eager", "step 64 px bf16 captured with a critic"):
        row = last_of[name]
        assert row["images_per_second"] * row["ms_per_step"] == pytest.approx(1e3 * row["batch_size"])
        assert row["rehearsal"] and row["share_of_peak"] > 0
    assert "Skipped in machine: CUDA graphs" in capsys.readouterr().out
    assert "runs as a CUDA graph" in Path("trial/log.txt").read_text()

    scores = table(Path("trial/recipes.md").read_text())
    assert scores.keys() == {*rivals, "64px-clean-guided-at-1"}
    assert all(
        row["frechet"] and row["copies"] and Path(f"trial/recipes-{name}.png").exists() for name, row in scores.items()
    )
    turns = list(
        pairwise(sorted((row for row in rows if "turn_began_at" in row), key=lambda row: row["turn_began_at"]))
    )
    assert all(earlier["turn_ended_at"] <= later["turn_began_at"] for earlier, later in turns)
    assert any(later["started_at"] < earlier["turn_ended_at"] for earlier, later in turns)
    with pytest.raises(SystemExit):
        main(["--out", "trial", "--device", "cpu"])


def test_the_race_goes_on_past_a_rival_that_fails_and_says_what_this_machine_lacks(capsys):
    Path("bad.toml").write_text('recipe = "tiny"\nmixture_clusters = 9999')
    Path("mine.toml").write_text('recipe = "tiny"\nimage_size = 32')
    Path("latent.toml").write_text('recipe = "tiny"\nvae = "some/vae"')
    absent = [word for flag in ("--loss-network", "--vae", "--features") for word in (flag, str(Path("no").absolute()))]
    status, rows = rehearse("--only", "recipes", *absent, "--rivals", "bad.toml", "64px", "latent.toml", "mine.toml")
    output = capsys.readouterr().out
    assert status == 1 and rows[-1]["failed"].startswith("bad: TrainerError: --mixture-clusters")
    for skipped in ("64px, since it needs --loss-network", "latent, since it needs --vae", "the distances of mine"):
        assert f"Skipped in recipes: {skipped}" in output
    assert [row["copies"] for row in rows if row.get("samples") == "mine"] == [0]


def test_a_race_without_time_to_train_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.gpu.recipe_race._obstacle", lambda *_: None)
    (row,) = race_recipes(Trial("cuda", tmp_path, tmp_path, data=tmp_path), seconds=200)
    assert "too few for 11 rivals" in row["failed"]


def test_each_rival_resolves_on_a_gpu_to_what_its_file_says_and_to_a_run_of_its_own():
    assert sorted(RIVALS) == sorted(path.stem for path in FOLDER.glob("*.toml"))
    runs = []
    for rival in find_rivals([]):
        said = {key: value for key, value in rival.settings.items() if key not in ("image_size", "vae")}
        found = LATENTS if "vae" in rival.settings else None
        run = resolved({"config": str(rival.path), "minutes": 0.5}, on_cpu=False, found=found)
        assert said.items() <= run.items() and run["repa_loss"] and run not in runs, rival.name
        runs.append(run)


def test_a_rehearsal_leaves_a_peer_100_images_after_some_are_held_out(tmp_path):
    training, _ = open_set(OwnImages(Trial("cpu", tmp_path, tmp_path).images, 64))
    assert len(training.pixels) >= 100


def hanging(trial, seconds):
    yield {"begun": True}
    time.sleep(600)


def dying(trial, seconds):
    os._exit(1)


def failing(trial, seconds):
    raise RuntimeError("a device-side assert")


def telling_its_process(trial, seconds):
    yield {"process": os.getpid()}


def test_after_a_part_that_hangs_dies_or_fails_the_next_has_a_new_process(tmp_path, monkeypatch):
    monkeypatch.setattr(Trial, "processes", multiprocessing.get_context("fork"))  # which spares the imports
    with Worker(Trial("cpu", tmp_path, tmp_path)) as worker:

        def run(work, limit=60):
            return list(worker.run(Part("part", work), 1, limit))

        processes = run(telling_its_process)
        assert run(telling_its_process) == processes
        for work, limit, reason in ((hanging, 0.3, "ended after"), (dying, 60, "died"), (failing, 60, "device-side")):
            assert reason in run(work, limit)[-1]["failed"]
            processes += run(telling_its_process)
    assert len({row["process"] for row in processes}) == 4
