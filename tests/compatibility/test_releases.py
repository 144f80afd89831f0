"""Runs, exports and programs of every release go on working. scripts/write_release_fixtures.py wrote the fixtures."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from ddpm_trainer import load
from ddpm_trainer.cli.commands import COMMANDS
from ddpm_trainer.cli.main import parse
from ddpm_trainer.config.given import TRAIN_SECTIONS
from ddpm_trainer.config.section import DERIVED, fields_of, without
from ddpm_trainer.storage.migrate import migrate_settings
from tests.compatibility import cases, surface
from tests.helpers import ROOT, checkpoint, rows, succeed

# Another CPU rounds differently. With kernels held to AVX2 or to SSE4.1 in place of AVX-512, logged numbers moved
# by up to 2e-6 of their size and pixels in 0..1 by up to 3e-6.
LOG_TOLERANCE = 1e-4
PIXEL_TOLERANCE = 1e-4

RUNS = [(release, case) for release, names in cases.CASES.items() for case in names]
EXPORTS = [(release, export) for release, names in cases.EXPORTS.items() for export in names]


@pytest.fixture
def in_a_copy(release):
    shutil.copytree(ROOT / f"tests/fixtures/release-{release}", ".", dirs_exist_ok=True)


pytestmark = pytest.mark.usefixtures("in_a_copy")


def expected(name):
    return json.loads(Path(f"expected/{name}.json").read_text())


def assert_has_the_settings(stored, version, out, unlike=()):
    stored = without(migrate_settings(stored, version, Path(out)), *unlike)
    settings = json.loads(json.dumps(checkpoint(out)["settings"]).replace(f"{Path.cwd()}{os.sep}", ""))
    fields = fields_of(TRAIN_SECTIONS)  # a setting that does not apply is left out, and then has its default
    assert {key: settings.get(key, fields[key].default) for key in stored} == stored


@pytest.mark.parametrize(("release", "case"), RUNS)
def test_a_paused_run_goes_on_to_the_stored_losses_and_sample(case):
    out, then = f"runs/{case}", expected(case)
    version = checkpoint(out)["format_version"]
    cases.train(case, out)
    for row, stored in zip(rows(out)[cases.PAUSE :], then["next_rows"], strict=True):
        assert {key: row.get(key) for key in stored} == pytest.approx(stored, rel=LOG_TOLERANCE)
    np.testing.assert_allclose(cases.sample(case, out), np.load(f"expected/{case}.npy"), atol=PIXEL_TOLERANCE)
    assert_has_the_settings(then["settings"], version, out)
    saved = checkpoint(out)
    assert [list(saved[part]) for part in ("model", "ema")] == [then["keys"][part] for part in ("model", "ema")]
    assert saved["run"].keys() >= set(then["keys"]["run"])


@pytest.mark.parametrize(("release", "case"), [run for run in RUNS if run[1] in cases.COMMANDS])
def test_its_config_starts_a_run_with_the_same_choices(case):
    cases.run_training(case, f"--config runs/{case}/config.toml --out new --stop-at-step {cases.PAUSE}")
    found = [key for key, field in fields_of(TRAIN_SECTIONS).items() if DERIVED in field.metadata]
    assert_has_the_settings(expected(case)["settings"], checkpoint(f"runs/{case}")["format_version"], "new", found)


@pytest.mark.parametrize("release", cases.CASES)
def test_info_reads_every_run_and_export(release, capsys):
    runs = [f"runs/{case}" for case in cases.CASES[release]]
    succeed(f"info {' '.join([*runs, *cases.EXPORTS[release]])} --json")
    states = [each["state"] for each in json.loads(capsys.readouterr().out)]
    assert states == ["paused"] * len(runs) + ["export"] * len(cases.EXPORTS[release])


@pytest.mark.parametrize(("release", "export"), EXPORTS)
def test_its_export_gives_the_stored_sample(release, export):
    sample = load(export).sample(**cases.EXPORT_OPTIONS.get(cases.EXPORTS[release][export], {}))
    np.testing.assert_allclose(sample, np.load(f"expected/{export}.npy"), atol=PIXEL_TOLERANCE)


@pytest.mark.parametrize("release", cases.CASES)
def test_every_flag_and_choice_is_still_there():
    for command, before in expected("flags").items():
        flags = surface.flags_of(command)
        for flag, kind in before.items():
            if isinstance(kind, list) and flags[flag] == "value":  # it is no longer limited to a few choices
                assert all(parse(COMMANDS[command], ["x"] * (command != "train") + [flag, choice]) for choice in kind)
            else:
                assert set(kind) <= set(flags[flag]) if isinstance(kind, list) else kind == flags[flag], (command, flag)


@pytest.mark.parametrize("release", cases.CASES)
def test_every_public_signature_still_takes_what_it_took():
    signatures = surface.signatures(load("export"))
    for name, before in expected("signatures").items():
        assert [parameter for parameter in signatures[name] if parameter in before] == before, name
        added = [parameter for parameter in signatures[name] if parameter not in before]
        assert all("KEYWORD_ONLY" in parameter and "required" not in parameter for parameter in added), name


@pytest.mark.parametrize("release", [1])
def test_a_run_that_trained_on_a_mask_goes_on_with_it():
    Path("pictures/odd/1.png").rename("pictures/odd/3_mask.png")
    cases.train("classes", "runs/classes")
    assert checkpoint("runs/classes")["step"] == cases.END
