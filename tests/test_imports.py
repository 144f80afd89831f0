import ast
import subprocess
import sys

import pytest

import ddpm_trainer
from tests.helpers import ROOT

PEERS = {"training", "diffusion", "networks", "data"}
ABOVE = {"cli", "assembly", "building", "loading", "model", "pretrained", "evaluation"}


@pytest.mark.parametrize("package", sorted(PEERS))
def test_imports_point_one_way(package):
    for path in (ROOT / "ddpm_trainer" / package).glob("*.py"):
        modules = [node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        imported = {module.split(".")[1] for module in modules if module.startswith("ddpm_trainer.")}
        assert not imported & (PEERS - {package} | ABOVE), path


def test_the_public_names_are_these():
    assert [getattr(ddpm_trainer, name).__name__ for name in ddpm_trainer.__all__] == [
        "Hook",
        "Trainer",
        "TrainerError",
        "load",
    ]


def test_a_misspelt_flag_is_refused_without_importing_torch():
    code = (
        "import sys; from ddpm_trainer.cli.main import main; print(main(['train', '--stpes']), 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT).stdout == "1 False\n"
