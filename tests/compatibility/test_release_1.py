"""Runs, exports and programs of release 1 go on working. scripts/write_release_fixtures.py wrote the fixtures."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from ddpm_trainer import load
from tests.compatibility import cases, surface
from tests.helpers import ROOT, assert_same_run, checkpoint, pixels, rows, succeed

COMMIT = "e5b411e"
FIXTURE = ROOT / "tests/fixtures/release-1"

# Another CPU rounds differently. With kernels held to AVX2 or to SSE4.1 in place of AVX-512, logged numbers moved
# by up to 2e-6 of their size and pixels in 0..1 by up to 3e-6.
LOG_TOLERANCE = 1e-4
PIXEL_TOLERANCE = 1e-4


def expected(name):
    return json.loads((FIXTURE / f"expected/{name}.json").read_text())


@pytest.fixture
def in_a_copy():
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)


@pytest.fixture(scope="module")
def finished_by_release_1(tmp_path_factory):
    """A copy of the fixtures in which that commit's own code has finished the runs, on this machine."""
    archive = subprocess.run(["git", "archive", COMMIT, "ddpm_trainer"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {COMMIT} in the git history")
    code, work = tmp_path_factory.mktemp("code"), tmp_path_factory.mktemp("work")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(code, filter="data")
    shutil.copytree(FIXTURE, work, dirs_exist_ok=True)
    # Only release 1 has the module `assembly`, so importing it proves whose code runs.
    program = f"import ddpm_trainer.assembly, runpy; runpy.run_path({cases.__file__!r}, run_name='__main__')"
    subprocess.run([sys.executable, "-c", program], cwd=work, env=os.environ | {"PYTHONPATH": str(code)}, check=True)
    return work


def assert_has_the_stored_settings(case, out):
    settings = json.loads(json.dumps(checkpoint(out)["settings"]).replace(f"{Path.cwd()}{os.sep}", ""))
    stored = expected(case)["settings"]
    assert {key: settings.get(key) for key in stored} == stored


@pytest.mark.parametrize("case", cases.CASES)
def test_a_paused_run_goes_on_to_the_stored_losses_and_sample(in_a_copy, case):
    out = f"runs/{case}"
    cases.finish(case)
    for row, then in zip(rows(out)[cases.PAUSE :], expected(case)["next_rows"], strict=True):
        assert row == pytest.approx(then, rel=LOG_TOLERANCE)
    np.testing.assert_allclose(np.load(f"{out}/sample.npy"), np.load(f"expected/{case}.npy"), atol=PIXEL_TOLERANCE)
    assert_has_the_stored_settings(case, out)
    for part, keys in expected(case)["keys"].items():
        assert list(checkpoint(out)[part]) == keys


def test_on_one_machine_every_run_ends_on_the_bits_of_release_1(in_a_copy, finished_by_release_1):
    for case in cases.CASES:
        cases.finish(case)
        ours, theirs = Path("runs", case), finished_by_release_1 / "runs" / case
        assert_same_run(ours, theirs)
        assert np.array_equal(pixels(ours / "sample-2.png"), pixels(theirs / "sample-2.png")), case
        for name in ("metrics.jsonl", "sample.npy"):
            assert (ours / name).read_bytes() == (theirs / name).read_bytes(), (case, name)


@pytest.mark.parametrize("case", cases.CASES)
def test_its_command_still_starts_the_same_run(in_a_copy, case):
    cases.train(case, "new", stop=cases.PAUSE)
    assert_has_the_stored_settings(case, "new")
    for row, then in zip(rows("new"), rows(f"runs/{case}"), strict=True):
        assert row == pytest.approx(then, rel=LOG_TOLERANCE)


@pytest.mark.parametrize("case", cases.COMMANDS)
def test_its_config_still_describes_the_run(in_a_copy, case):
    succeed(f"train --config runs/{case}/config.toml --out new --stop-at-step {cases.PAUSE}")
    assert_has_the_stored_settings(case, "new")


def test_its_export_gives_the_stored_sample():
    sample = load(FIXTURE / "export").sample(label="odd")
    np.testing.assert_allclose(sample, np.load(FIXTURE / "expected/export.npy"), atol=PIXEL_TOLERANCE)


@pytest.mark.parametrize("command", surface.COMMANDS)
def test_every_flag_and_choice_is_still_there(command):
    flags = surface.flags_of(command)
    for flag, kind in expected("flags")[command].items():
        assert set(kind) <= set(flags[flag]) if isinstance(kind, list) else kind == flags[flag], flag


def test_every_public_signature_still_takes_what_it_took():
    signatures = surface.signatures(load(FIXTURE / "export"))
    for name, before in expected("signatures").items():
        assert [parameter for parameter in signatures[name] if parameter in before] == before, name
        added = [parameter for parameter in signatures[name] if parameter not in before]
        assert all("KEYWORD_ONLY" in parameter and "required" not in parameter for parameter in added), name
