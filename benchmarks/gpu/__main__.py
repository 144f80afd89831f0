"""The GPU trial: all that is worth knowing about training on this card, in under 9 minutes and with no network.

    python -m benchmarks.gpu --out DIR [--data photos.zip]
    python -m benchmarks.gpu --out DIR --data photos.zip --only recipes
    python -m benchmarks.gpu --out DIR --device cpu

It appends each result to DIR/results.jsonl as it comes, and goes on past a part that fails or hangs. On a CPU it is a
rehearsal: the same parts on tiny networks, whose times say nothing of a GPU. benchmarks/README.md has the parts.
"""

import json
import os
import re
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.common import Row, hide_gpus, new_parser
from benchmarks.gpu.parts import PARTS, RACE
from benchmarks.gpu.recipe_race import find_rivals
from benchmarks.gpu.trial import Part, Trial
from benchmarks.gpu.worker import Worker
from ddpm_trainer.errors import TrainerError

_PATIENCE = 3  # a part is ended after this many times its share of the time
_SECONDS_TO_START = 30  # for a new worker's imports, on top of that
_SECONDS_TO_CLOSE = 5


def run_parts(parts: Sequence[Part], trial: Trial, seconds: float) -> list[Row]:
    """Run each part with its share of the time that is left, and write and return all rows."""
    end = time.monotonic() + seconds - _SECONDS_TO_CLOSE
    rows = []
    with Worker(trial) as worker, (trial.out / "results.jsonl").open("x") as results:
        for index, part in enumerate(parts):
            left = end - time.monotonic()
            share = left * part.weight / sum(later.weight for later in parts[index:])
            limit = min(left, _PATIENCE * share + _SECONDS_TO_START)
            for found in worker.run(part, share, limit) if left > 0 else [{"failed": "no time was left"}]:
                rows.append({"part": part.name, "rehearsal": trial.is_rehearsal} | found)
                print(json.dumps(rows[-1]), file=results, flush=True)
                print(f"{part.name}: {', '.join(_describe(*entry) for entry in found.items())}", flush=True)
    return rows


def _describe(key: str, value: object) -> str:
    return f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"


def _parse(arguments: list[str] | None) -> tuple[Namespace, list[Part]]:
    """Return the checked flags, and the parts that they ask for."""
    parser = new_parser(__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the results, the log and the grids")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=510, help="for all parts together")
    parser.add_argument("--only", default="", metavar="PATTERN", help="only the parts whose name matches")
    quality = parser.add_argument_group("the quality run and the race of recipes")
    quality.add_argument("--data", type=Path, help="colour images, with a test split to score against")
    quality.add_argument("--image-size", type=int, default=64, help="unless a rival names its own")
    quality.add_argument("--minutes", type=float, help="for each trainer, in place of a share of --seconds")
    quality.add_argument("--features", default="dinov2", help="used only if it is on this machine")
    quality.add_argument("--loss-network", help="as for `train`; without it, one that is in the cache is used")
    quality.add_argument("--vae", help="a folder, for the rivals in latents; without it, theirs must be in the cache")
    quality.add_argument("--rivals", nargs="+", default=[], help="files for --config, or names from recipes/")
    flags = parser.parse_args(arguments)
    parts = [part for part in PARTS if re.search(flags.only, part.name)]
    if flags.device == "cuda" and not flags.only:
        parts.remove(RACE)
    try:
        find_rivals(flags.rivals)
    except TrainerError as error:
        parser.error(str(error))
    if not parts:
        parser.error(f"No part matches --only. There are: {'; '.join(part.name for part in PARTS)}.")
    if (flags.out / "results.jsonl").exists():
        parser.error(f"{flags.out} already has results. Choose another --out.")
    if flags.data and not flags.data.exists():
        parser.error(f"There is no {flags.data}.")
    if flags.device == "cpu":
        hide_gpus()
    elif not torch.cuda.is_available():
        parser.error("torch finds no GPU. To rehearse on the CPU, give --device cpu.")
    return flags, parts


def main(arguments: list[str] | None = None) -> int:
    flags, parts = _parse(arguments)
    os.environ |= {"HF_HUB_OFFLINE": "1", "ACCELERATE_USE_CPU": str(flags.device == "cpu")}
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # --deterministic needs it from the worker's start
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # it reports the processes that we kill
    flags.out.mkdir(parents=True, exist_ok=True)
    began = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        os.environ["DDPM_TRAINER_CACHE"] = str(Path(work, "cache"))
        names = ("image_size", "minutes", "features", "loss_network", "vae", "rivals")
        options = {name: getattr(flags, name) for name in names}
        trial = Trial(flags.device, flags.out.absolute(), Path(work), flags.data and flags.data.absolute(), **options)
        rows = run_parts(parts, trial, flags.seconds)
    print(f"\n{len(parts)} parts in {time.monotonic() - began:.0f} s. Results and the log are in {flags.out}.")
    for outcome in ("skipped", "failed"):
        for row in rows:
            if outcome in row:
                print(f"{outcome.capitalize()} in {row['part']}: {row[outcome]}")
    if RACE not in parts and not flags.only:
        print("Skipped: the race of recipes, which takes as long again. Give --only recipes.")
    return int(any("failed" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
