"""Train on a set of photographs by the real launcher, and score the samples. docs/photographs.md has the method.

    python -m benchmarks.photographs cats.zip --out results/cats -- --minutes 2

The set needs a test split. What follows the -- goes to `train`. It writes grid.png and scores.json under --out.
"""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.common import ROOT, new_parser
from benchmarks.photograph_scores import SAMPLES, score
from benchmarks.race.sets import to_floats
from ddpm_trainer.core.images import save_png, to_grid
from ddpm_trainer.storage.run_folder import open_checkpoint

_GRID_SHAPE = (4, 12)
_KIB_IN_A_GIB = 2**20


def run_module(arguments: list[object], package: Path) -> float:
    """Run a Python module beside that version of the package, and return its largest process's peak memory in GiB."""
    process = subprocess.Popen([sys.executable, "-m", *map(str, arguments)], cwd=package)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed.")
    return usage.ru_maxrss / _KIB_IN_A_GIB


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--count", type=int, default=SAMPLES, help="the number of samples")
    parser.add_argument("--features", default="dinov2")
    parser.add_argument("training", nargs="*", help="flags for `train`")
    flags = parser.parse_intermixed_args(arguments)
    data, out = flags.data.absolute(), flags.out.absolute()

    launcher = ["accelerate.commands.launch", "--num_processes", 1, "-m", "ddpm_trainer"]
    peak = run_module([*launcher, "train", "--data", data, "--out", out / "run", *flags.training], ROOT)
    shutil.rmtree(out / "samples", ignore_errors=True)  # or an earlier scoring's would be counted too
    run_module(["ddpm_trainer", "sample", out / "run", "--count", flags.count, "--out", out / "samples"], ROOT)
    samples = np.stack([np.atleast_3d(np.asarray(Image.open(path))) for path in sorted(out.glob("samples/*.png"))])
    save_png(to_grid(to_floats(samples[: math.prod(_GRID_SHAPE)]), _GRID_SHAPE[1]), out / "grid.png")

    (_, last), _ = open_checkpoint(out / "run")
    result: dict[str, Any] = {"steps": last["step"], "seconds": last["run"]["seconds"], "peak_gib": peak}
    result |= score(samples, data, flags.features, cache=out.parent)
    (out / "scores.json").write_text(json.dumps(result, indent=2))
    print(", ".join(f"{name} {value:.4g}" for name, value in result.items() if value is not None))


if __name__ == "__main__":
    main()
