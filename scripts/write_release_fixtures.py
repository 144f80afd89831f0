"""Write tests/fixtures/release-N: paused runs, what each went on to do, an export, and the public surface.

    PYTHONPATH=. python scripts/write_release_fixtures.py N

Run it once for each release, with that release's code. It refuses to replace a release's fixtures.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from ddpm_trainer import load
from ddpm_trainer.cli.main import main
from tests import helpers
from tests.compatibility import cases, surface
from tests.pretrained import pipelines

PHASES = '[[phases]]\nsteps = 3\n\n[[phases]]\nepochs = 1\nlr_schedule = "cosine"\nlr = 0.5\n'
OWN_BASE = "--data pictures --widths 8,8 --depth 1 --mixture-clusters 2 --class-conditional --steps 5 --num-samples 0"


def write_inputs() -> None:
    for path in helpers.write_pictures("pictures", 12).glob("*/*.png"):
        path.with_suffix(".txt").write_text(f"an {path.parent.name} one")
    Path("phases.toml").write_text(PHASES)
    pipelines.unconditional("bases/unconditional", width=8)
    pipelines.text_to_image("bases/text", width=8)
    with tempfile.TemporaryDirectory() as out:
        main(["train", *OWN_BASE.split(), "--out", out])
        shutil.copy(Path(out) / "model-1.pt", "bases/own.pt")


def make_paths_relative() -> None:
    """Rewrite the absolute paths that the runs have stored, which only this machine has."""
    here = f"{Path.cwd()}{os.sep}"
    for path in Path().rglob("config.toml"):
        path.write_text(path.read_text().replace(here, ""))
    for path in Path().rglob("*.pt"):
        saved = torch.load(path, weights_only=True)
        saved["settings"] = json.loads(json.dumps(saved["settings"]).replace(here, ""))
        torch.save(saved, path)


def write_expectations(case: str) -> None:
    """Store the paused run's settings and keys, and the log and a sample of its unbroken twin."""
    paused = helpers.checkpoint(f"runs/{case}")
    with tempfile.TemporaryDirectory() as unbroken:
        cases.train(case, unbroken)
        np.save(f"expected/{case}.npy", cases.sample(case, unbroken))
        next_rows = helpers.rows(unbroken)[cases.PAUSE :]
    keys = {part: list(paused[part]) for part in ("model", "ema", "run")}
    write_json(f"expected/{case}.json", {"settings": paused["settings"], "keys": keys, "next_rows": next_rows})


def write_json(path: str, content: object) -> None:
    Path(path).write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    fixture = Path(__file__).parents[1] / f"tests/fixtures/release-{sys.argv[1]}"
    (fixture / "expected").mkdir(parents=True)
    os.chdir(fixture)
    torch.set_num_threads(1)
    write_inputs()
    for name in cases.CASES:
        cases.train(name, f"runs/{name}", stop=cases.PAUSE)
    main(["export", "runs/classes", "--out", "export"])
    np.save("expected/export.npy", load("export").sample(label="odd"))
    make_paths_relative()
    for name in cases.CASES:
        write_expectations(name)
    write_json("expected/flags.json", {command: surface.flags_of(command) for command in surface.COMMANDS})
    write_json("expected/signatures.json", surface.signatures(load("export")))
    for leftover in (*Path().rglob("report.html"), *Path().rglob("*.lock")):
        leftover.unlink()
