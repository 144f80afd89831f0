import json
import multiprocessing
import os
import time
from pathlib import Path
from unittest.mock import patch

import pytest

from benchmarks.gpu.__main__ import main
from benchmarks.gpu.parts import Part
from benchmarks.gpu.trial import Trial
from benchmarks.gpu.worker import Worker
from benchmarks.race.sets import OwnImages, open_set


def test_a_short_rehearsal_writes_its_results_names_what_it_skips_and_fails_for_a_failed_part(capsys):
    Path("empty").mkdir()
    only = "machine|step 32 px fp32|captured against|sampling|quality"
    with patch.dict(os.environ):
        assert main(["--out", "trial", "--device", "cpu", "--seconds", "300", "--only", only, "--data", "empty"]) == 1
    rows = [json.loads(line) for line in Path("trial/results.jsonl").read_text().splitlines()]
    last_of = {row["part"]: row for row in rows}
    assert [row["part"] for row in rows if "failed" in row] == ["quality"], rows
    assert last_of["captured against eager"]["same_bits"] and last_of["sampling"]["images_per_second"] > 0
    for kind in ("eager", "captured"):
        row = last_of[f"step 32 px fp32 {kind}"]
        assert row["images_per_second"] * row["ms_per_step"] == pytest.approx(1e3 * row["batch_size"])
        assert row["rehearsal"] and row["share_of_peak"] > 0
    assert "Skipped in machine: CUDA graphs" in capsys.readouterr().out
    assert "runs as a CUDA graph" in Path("trial/log.txt").read_text()
    with pytest.raises(SystemExit):
        main(["--out", "trial", "--device", "cpu"])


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
