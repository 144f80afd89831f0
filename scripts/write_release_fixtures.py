"""Write tests/fixtures/release-N: paused runs, what each went on to do, exports, and the public surface.

    PYTHONPATH=. python scripts/write_release_fixtures.py N

Run it once for each release, with that release's code. It refuses to replace a release's fixtures.
First add the release's cases to tests/compatibility/cases.py, and what they read to `write_inputs` here.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save

from ddpm_trainer import load
from tests import helpers
from tests.compatibility import cases, surface
from tests.pretrained import pipelines


def write_inputs() -> None:
    for number in range(12):
        name = Path("odd" if number % 2 else "even", f"{number}.png")
        for folder, picture in (("pictures", _blotches(number, 16)), ("inputs", _blotches(100 + number, 16))):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            picture.save(folder / name)
    Image.fromarray(np.pad(np.full((6, 6), 255, np.uint8), 5)).save("mask.png")
    pipelines.write_three_shapes("shapes")
    pipelines.sdxl("bases/sdxl", width=8)


def _blotches(seed: int, side: int) -> Image.Image:
    return helpers.noise_picture(seed, (4, 4)).resize((side, side), Image.Resampling.BICUBIC)


def write_scores(run: str) -> None:
    """Have `evaluate` score a run, in the features of a small DINOv2 with random weights."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 56}
    transformers.Dinov2Model(transformers.Dinov2Config(initializer_range=0.2, **sizes)).save_pretrained("features")
    helpers.succeed(f"evaluate {run} --count 8 --features features --threads 1")
    shutil.rmtree("features")


def make_paths_relative() -> None:
    """Rewrite the absolute paths that the runs and the exports have stored, which only this machine has."""
    here = f"{Path.cwd()}{os.sep}"
    for path in (*Path().rglob("config.toml"), *Path().rglob("scores.json")):
        path.write_text(path.read_text().replace(here, ""))
    for path in Path().rglob("*.pt"):
        saved = torch.load(path, weights_only=True)
        saved["settings"] = json.loads(json.dumps(saved["settings"]).replace(here, ""))
        torch.save(saved, path)
    for path in Path().glob("export*/model.safetensors"):
        with safe_open(path, "pt") as file:
            metadata = {key: text.replace(here, "") for key, text in file.metadata().items()}
        path.write_bytes(save(load_file(path), metadata))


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
    release = int(sys.argv[1])
    fixture = Path(__file__).parents[1] / f"tests/fixtures/release-{release}"
    (fixture / "expected").mkdir(parents=True)
    os.chdir(fixture)
    torch.set_num_threads(1)
    write_inputs()
    for name in cases.CASES[release]:
        cases.train(name, f"runs/{name}", stop=cases.PAUSE)
    write_scores(f"runs/{cases.EXPORTS[release]['export']}")
    for export, name in cases.EXPORTS[release].items():
        helpers.succeed(f"export runs/{name} --out {export}")
        np.save(f"expected/{export}.npy", load(export).sample(**cases.EXPORT_OPTIONS.get(name, {})))
    make_paths_relative()
    for name in cases.CASES[release]:
        write_expectations(name)
    write_json("expected/flags.json", {command: surface.flags_of(command) for command in surface.COMMANDS})
    write_json("expected/signatures.json", surface.signatures(load("export")))
    shutil.rmtree(cases.LOSS_NETWORK)
    for leftover in (*Path().rglob("report.html"), *Path().rglob("*.lock")):
        leftover.unlink()
