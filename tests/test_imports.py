"""import-linter holds the layers, by the contracts in pyproject.toml. These are the rules that it cannot state."""

import re
import subprocess
import sys

import pytest

import ddpm_trainer
from tests.helpers import ROOT

PACKAGE = ROOT / "ddpm_trainer"


def test_the_public_names_are_these():
    names = [getattr(ddpm_trainer, name).__name__ for name in ddpm_trainer.__all__]
    assert names == ["Diffusion", "Hook", "Images", "Trainer", "TrainerError", "load"]


def test_only_the_modules_that_settle_or_store_settings_look_into_flat_settings():
    readers = {path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if re.search(r"\.flat\b", path.read_text())}
    others = {path.as_posix() for path in readers if path.parts[0] not in ("config", "storage")}
    assert readers and others <= {"jobs/diffusion.py", "jobs/library.py", "jobs/settings.py"}


@pytest.mark.parametrize("command", ["train", "sample", "check-data", "evaluate", "export", "info"])
@pytest.mark.parametrize(("flag", "answer"), [("--help", "usage: ddpm-trainer"), ("--stpes", "error: ")])
def test_the_help_and_a_misspelt_flag_are_answered_without_importing_torch(command, flag, answer):
    program = f"""
import atexit, sys
atexit.register(lambda: print("torch" in sys.modules))
from ddpm_trainer.cli.main import main
main({[command, flag]})
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert answer in result.stdout + result.stderr
    assert result.stdout.splitlines()[-1] == "False"


def test_no_benchmark_imports_the_tests():
    sources = {path.name: path.read_text() for path in (PACKAGE.parent / "benchmarks").rglob("*.py")}
    assert sources and [name for name, text in sources.items() if re.search(r"(from|import) tests\b", text)] == []
