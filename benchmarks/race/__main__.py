"""Quality against wall time, for this trainer and two others. docs/speed.md has the method.

    python -m benchmarks.race [PATTERN] [--device cuda]

It runs those of entrants-DEVICE.toml that have no result yet, and then draws the plot again.
To run one again, as after a change to its options, delete its rows from the results and its folder under --work.
"""

import argparse
import json
import os
import platform
import re
from pathlib import Path

import numpy as np
import torch

from benchmarks.race.entrants import Entrant, read_entrants
from benchmarks.race.judges import FEW, judge
from benchmarks.race.sets import to_floats
from ddpm_trainer.core.cpu import usable_cores
from ddpm_trainer.core.images import save_png, to_grid


def machine(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    described = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", described.read_text()) if described.exists() else []
    return names[0] if names else platform.machine()


def score(entrant: Entrant, moment: float, work: Path, device: str) -> dict:
    pixels, facts = entrant.draw(moment, work, device)
    np.save(work / entrant.key / f"{moment:g}.npy", pixels)
    save_png(to_grid(to_floats(pixels[:FEW]), 10), work / entrant.key / f"{moment:g}.png")
    row = {key: getattr(entrant, key) for key in ("key", "name", "tool", "images", "seed", "cores", "samples")}
    row |= {"minutes": moment, "finished": moment == entrant.minutes, "machine": machine(device), **facts}
    for name in ("classifier", "dinov2"):
        row[name] = judge(name, pixels, entrant.images, work, device)
    return json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.4g}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="only entrants whose key matches, such as tiles/")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--work", type=Path, help="for weights and samples. Default: results/race-DEVICE")
    parser.add_argument("--results", type=Path, help="default: results-DEVICE.jsonl beside this file")
    parser.add_argument("--train-only", action="store_true", help="leave the scores to a later call")
    flags = parser.parse_args()
    flags.work = (flags.work or Path(f"results/race-{flags.device}")).absolute()
    results = flags.results or Path(__file__).with_name(f"results-{flags.device}.jsonl")
    if flags.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the peers' Accelerator would take a GPU that it can see
    else:  # for the peers, what our trainer turns on for itself
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True

    def rows() -> list[dict]:
        return [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []

    for entrant in (each for each in read_entrants(flags.device) if re.search(flags.pattern, each.key)):
        done = [row["minutes"] for row in rows() if row["key"] == entrant.key]
        for moment in (moment for moment in reversed(entrant.moments) if moment not in done):
            if others := {row["machine"] for row in rows()} - {machine(flags.device)}:
                parser.error(f"The times in {results} are from another machine, {others.pop()}. Give a new --results.")
            torch.set_num_threads(entrant.cores)
            entrant.train(flags.work, flags.device)
            torch.set_num_threads(usable_cores())
            if not flags.train_only:
                row = score(entrant, moment, flags.work, flags.device)
                with results.open("a") as file:
                    print(json.dumps(row), file=file)
                print(json.dumps(row))
    if not flags.train_only:
        from benchmarks.race.summary import plot, tabulate

        print(tabulate(rows()))
        plot(rows(), results.with_suffix(".png"))


if __name__ == "__main__":
    main()
