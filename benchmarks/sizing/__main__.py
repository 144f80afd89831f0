"""Which of the CPU's default networks draws best in a given time. docs/speed.md has the method.

    python -m benchmarks.sizing cats.zip --image-size 32                     # times the networks, on a quiet machine
    python -m benchmarks.sizing cats.zip --image-size 32 --minutes 2 8 30    # trains and scores them

The set needs a test split. A run's steps follow from the recorded pace, so runs may share a machine, or use any other.
It prints the table, and puts each set's samples side by side under --work.
Rows are found by the set's name, and only missing ones are made. To measure again, or otherwise, give a new --results.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.common import append_row, hide_gpus, machine_name, new_parser, print_table, read_rows, silenced
from benchmarks.photograph_scores import SAMPLES, score
from benchmarks.race.sets import OwnImages
from benchmarks.sizing.candidates import Candidate, time_in_turns
from benchmarks.sizing.summary import table_of, write_sheet
from ddpm_trainer.config.formulas import Budget


def recorded_paces(candidates: Sequence[Candidate], flags: argparse.Namespace) -> list[float]:
    """Return each one's seconds a step. If any has none on record, all are timed, so that they can be compared."""
    path = flags.results / "paces.jsonl"
    keys = [(str(candidate.images), candidate.network) for candidate in candidates]
    if not _read_paces(path).keys() >= set(keys):
        with tempfile.TemporaryDirectory() as work, silenced():
            timed = time_in_turns(candidates, flags.turns, flags.turn_minutes, Path(work))
        for (images, network), seconds in zip(keys, timed, strict=True):
            append_row(path, {"images": images, "network": network, "seconds": seconds, "machine": machine_name("cpu")})
    paces = _read_paces(path)  # as they were rounded, so that a later run takes the same steps
    return [paces[key] for key in keys]


def _read_paces(path: Path) -> dict[tuple[str, str], float]:
    return {(row["images"], row["network"]): row["seconds"] for row in read_rows(path)}


def measure(candidate: Candidate, minutes: float, pace: float, flags: argparse.Namespace) -> None:
    """Train, sample and score one network at one length, unless that has a row already."""
    path = flags.results / "scores.jsonl"
    cell = {"images": str(candidate.images), "network": candidate.network, "minutes": minutes, "seed": flags.seed}
    if any(cell.items() <= row.items() for row in read_rows(path)):
        return
    out = flags.work / str(candidate.images) / f"{minutes:g}min-{candidate.budget.name.lower()}-seed{flags.seed}"
    with silenced():
        pixels, facts = candidate.run(minutes, pace, out, seed=flags.seed, count=flags.count)
    np.save(out / "samples.npy", pixels)
    append_row(path, cell | facts | score(pixels, candidate.images.path, flags.features, cache=flags.work))


def _parser() -> argparse.ArgumentParser:
    budgets = [budget.name.lower() for budget in Budget]
    parser = new_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--image-size", type=int, default=64)
    parser.add_argument("--minutes", type=float, nargs="+", default=[], help="the lengths to train for")
    parser.add_argument("--networks", nargs="+", choices=budgets, default=budgets, help="by the budget that has it")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=SAMPLES, help="the number of samples")
    parser.add_argument("--features", default="dinov2")
    parser.add_argument("--turns", type=int, default=4, help="in the timing, for each network")
    parser.add_argument("--turn-minutes", type=float, default=0.05)
    parser.add_argument("--work", type=Path, default=Path("results/sizing"), help="for runs and samples")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent, help="the folder of the rows")
    return parser


def main(arguments: list[str] | None = None) -> None:
    flags = _parser().parse_args(arguments)
    hide_gpus()
    flags.results.mkdir(parents=True, exist_ok=True)
    images = OwnImages(flags.data.absolute(), flags.image_size)
    candidates = [Candidate(images, budget) for budget in Budget]
    paces = recorded_paces(candidates, flags)
    for minutes in flags.minutes:
        for candidate, pace in zip(candidates, paces, strict=True):
            if candidate.budget.name.lower() in flags.networks:
                measure(candidate, minutes, pace, flags)
    print_table(*table_of(read_rows(flags.results / "scores.jsonl")))
    write_sheet(flags.work / str(images))


if __name__ == "__main__":
    main()
