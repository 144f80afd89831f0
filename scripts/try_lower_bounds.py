"""Try the lower bounds of pyproject.toml: install each dependency at its oldest, and train, resume, sample and export.

    python scripts/try_lower_bounds.py [--extra onnx] [--keep torch --keep torchvision]

A package that is kept comes from the environment that runs this script, which spares a large download.
"""

import argparse
import os
import shlex
import subprocess
import sysconfig
import tempfile
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]

_TRAIN = "train --recipe tiny --steps 4 --batch-size 4 --num-samples 2 --wandb trial --out run"
_COMMANDS = [
    f"{_TRAIN} --stop-at-step 2",
    _TRAIN,
    "sample run --count 2 --out drawn",
    "export run --allow-copies --out export",
]
_OF_EXTRAS = {"onnx": ["export run --allow-copies --format onnx --out onnx"]}


def oldest(extras: list[str]) -> dict[str, Version]:
    """Return the lowest version of each package that all of its requirements on this platform allow."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + [line for extra in extras for line in project["optional-dependencies"][extra]]
    bounds: dict[str, Version] = {}
    for wanted in map(Requirement, lines):
        for bound in wanted.specifier if not wanted.marker or wanted.marker.evaluate() else ():
            bounds[wanted.name] = max(Version(bound.version), bounds.get(wanted.name, Version("0")))
    return bounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--extra", action="append", default=[], help="also try this extra")
    parser.add_argument("--keep", action="append", default=[], help="take this package as it is installed")
    arguments = parser.parse_args()
    pins = [f"{name}=={version}" for name, version in oldest(arguments.extra).items() if name not in arguments.keep]

    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        paths = sysconfig.get_paths("venv", vars={"base": folder})
        python = Path(paths["scripts"], "python")
        if arguments.keep:
            Path(paths["purelib"], "kept.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts", *pins], check=True
        )
        offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
        environment = os.environ | offline | {"PYTHONPATH": str(ROOT), "DDPM_TRAINER_CACHE": f"{folder}/cache"}
        for command in _COMMANDS + [command for extra in arguments.extra for command in _OF_EXTRAS.get(extra, ())]:
            subprocess.run(
                [python, "-m", "ddpm_trainer", *shlex.split(command)], cwd=folder, env=environment, check=True
            )
    print(f"Every command worked with {', '.join(pins)}")


if __name__ == "__main__":
    main()
