"""Quality against wall time, for this trainer and others. benchmarks/README.md has the method.

    python -m benchmarks.race [PATTERN] --data cats.zip    # entrants-photographs.toml, on any set with a test split
    python -m benchmarks.race [PATTERN] [--device cuda]    # entrants-DEVICE.toml, on Fashion-MNIST and colour tiles

It runs the entrants that have no result yet, and then draws the plot again.
To run one again, as after a change to its options, delete its rows from the results and its folder under --work.
"""

import argparse
import re
from pathlib import Path

import numpy as np

from benchmarks.common import Row, append_row, hide_gpus, machine_name, new_parser, read_rows
from benchmarks.race.admission import SIDES, admit
from benchmarks.race.entrants import Entrant, read_entrants
from benchmarks.race.judges import scores_of
from benchmarks.race.sets import OwnImages
from ddpm_trainer.core.cpu import usable_cores
from ddpm_trainer.core.process import using_threads
from ddpm_trainer.errors import TrainerError

_RECORDED_FIELDS = ("key", "name", "tool", "seed", "cores", "samples")
_PLOT_DPI = 110


def score(entrant: Entrant, moment: float, work: Path, device: str) -> Row:
    """Draw from an entrant's weights at a moment, keep the samples, and return their row."""
    pixels, facts = entrant.draw(moment, work, device)
    np.save(entrant.samples_file(moment, work), pixels)
    row = {key: getattr(entrant, key) for key in _RECORDED_FIELDS} | {"images": str(entrant.images)}
    row |= {"minutes": moment, "finished": moment == entrant.minutes, "machine": machine_name(device), **facts}
    return row | scores_of(pixels, entrant.images, work, device)


def unscored(entrants: list[Entrant], results: Path, pattern: str) -> list[tuple[Entrant, float]]:
    """Return the matching entrants and moments that have no row yet, with each entrant's last moment first."""
    done = {(row["key"], row["minutes"]) for row in read_rows(results)}
    return [
        (entrant, moment)
        for entrant in entrants
        for moment in reversed(entrant.moments)
        if re.search(pattern, entrant.key) and (entrant.key, moment) not in done
    ]


def summarise(entrants: list[Entrant], results: Path, work: Path) -> None:
    """Print the table, draw the plot beside the results, and draw each set's sheet of samples under `work`."""
    # --train-only needs no matplotlib.
    from benchmarks.race.sheets import write_sheets
    from benchmarks.race.summary import plot, tabulate

    rows = read_rows(results)
    print(tabulate(rows))
    if figure := plot(rows):
        figure.savefig(results.with_suffix(".png"), dpi=_PLOT_DPI)
    write_sheets(entrants, work)


def _parser() -> argparse.ArgumentParser:
    parser = new_parser(__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only entrants whose key matches, such as diffusers")
    parser.add_argument("--data", type=Path, help="a folder or an archive of photographs, with train/ and test/")
    parser.add_argument("--image-size", type=int, choices=SIDES, default=64, help="for --data")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--work", type=Path, help="for weights and samples. Default: results/race-DEVICE")
    parser.add_argument("--results", type=Path, help="default: results-*.jsonl beside the entrants' file")
    parser.add_argument("--train-only", action="store_true", help="leave the scores to a later call")
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = _parser()
    flags = parser.parse_args(arguments)
    device = flags.device
    photographs = OwnImages(flags.data.absolute(), flags.image_size) if flags.data else None
    race = "photographs" if photographs else device
    work = (flags.work or Path(f"results/race-{device}")).absolute()
    results = flags.results or Path(__file__).with_name(f"results-{race}.jsonl")
    if device == "cpu":
        hide_gpus()

    try:
        of_the_set = {"fingerprint": admit(photographs, read_rows(results), work)} if photographs else {}
    except TrainerError as error:
        parser.error(str(error))
    entrants = read_entrants(race, photographs)
    waiting = unscored(entrants, results, flags.pattern)
    raced = {str(entrant.images) for entrant in entrants}
    other_machines = {row["machine"] for row in read_rows(results) if row["images"] in raced} - {machine_name(device)}
    if waiting and other_machines:
        parser.error(f"The times in {results} are from another machine, {other_machines.pop()}. Give a new --results.")
    for entrant, moment in waiting:
        with using_threads(entrant.cores):
            entrant.train(work, device)
        if not flags.train_only:
            with using_threads(usable_cores()):
                append_row(results, score(entrant, moment, work, device) | of_the_set)
    if not flags.train_only:
        summarise(entrants, results, work)


if __name__ == "__main__":
    main()
