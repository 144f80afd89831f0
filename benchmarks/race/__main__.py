"""Quality against wall time, for this trainer and two others. docs/speed.md has the method.

    python -m benchmarks.race [PATTERN] [--device cuda]

It runs those of entrants-DEVICE.toml that have no result yet, and then draws the plot again.
To run one again, as after a change to its options, delete its rows from the results and its folder under --work.
"""

import json
import re
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import hide_gpus, machine_name, new_parser
from benchmarks.race.entrants import Entrant, Row, read_entrants
from benchmarks.race.judges import FEW, JUDGES, judge
from benchmarks.race.sets import to_floats
from ddpm_trainer.core.cpu import usable_cores
from ddpm_trainer.core.images import save_png, to_grid
from ddpm_trainer.core.process import using_threads

_RECORDED_FIELDS = ("key", "name", "tool", "images", "seed", "cores", "samples")
_SIGNIFICANT_DIGITS = 4
_GRID_COLUMNS = 10
_PLOT_DPI = 110


def score(entrant: Entrant, moment: float, work: Path, device: str) -> Row:
    """Draw from an entrant's weights at a moment, keep the samples, and return their row."""
    pixels, facts = entrant.draw(moment, work, device)
    np.save(work / entrant.key / f"{moment:g}.npy", pixels)
    save_png(to_grid(to_floats(pixels[:FEW]), _GRID_COLUMNS), work / entrant.key / f"{moment:g}.png")
    row = {key: getattr(entrant, key) for key in _RECORDED_FIELDS}
    row |= {"minutes": moment, "finished": moment == entrant.minutes, "machine": machine_name(device), **facts}
    row |= {name: judge(name, pixels, entrant.images, work, device) for name in JUDGES}
    return json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.{_SIGNIFICANT_DIGITS}g}"))


def read_rows(results: Path) -> list[Row]:
    return [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []


def append_row(results: Path, row: Row) -> None:
    with results.open("a") as file:
        print(json.dumps(row), file=file)
    print(json.dumps(row))


def unscored(results: Path, pattern: str, device: str) -> list[tuple[Entrant, float]]:
    """Return the matching entrants and moments that have no row yet, with each entrant's last moment first."""
    done = {(row["key"], row["minutes"]) for row in read_rows(results)}
    return [
        (entrant, moment)
        for entrant in read_entrants(device)
        for moment in reversed(entrant.moments)
        if re.search(pattern, entrant.key) and (entrant.key, moment) not in done
    ]


def summarise(results: Path) -> None:
    """Print the table, and draw the plot beside the results."""
    from benchmarks.race.summary import plot, tabulate  # --train-only needs no matplotlib

    rows = read_rows(results)
    print(tabulate(rows))
    if figure := plot(rows):
        figure.savefig(results.with_suffix(".png"), dpi=_PLOT_DPI)


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only entrants whose key matches, such as tiles/")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--work", type=Path, help="for weights and samples. Default: results/race-DEVICE")
    parser.add_argument("--results", type=Path, help="default: results-DEVICE.jsonl beside this file")
    parser.add_argument("--train-only", action="store_true", help="leave the scores to a later call")
    flags = parser.parse_args(arguments)
    device = flags.device
    work = (flags.work or Path(f"results/race-{device}")).absolute()
    results = flags.results or Path(__file__).with_name(f"results-{device}.jsonl")
    if device == "cpu":
        hide_gpus()
    else:  # for the peers, what our trainer turns on for itself
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True

    waiting = unscored(results, flags.pattern, device)
    other_machines = {row["machine"] for row in read_rows(results)} - {machine_name(device)}
    if waiting and other_machines:
        parser.error(f"The times in {results} are from another machine, {other_machines.pop()}. Give a new --results.")
    for entrant, moment in waiting:
        with using_threads(entrant.cores):
            entrant.train(work, device)
        if not flags.train_only:
            with using_threads(usable_cores()):
                append_row(results, score(entrant, moment, work, device))
    if not flags.train_only:
        summarise(results)


if __name__ == "__main__":
    main()
