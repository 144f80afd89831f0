"""The race of recipes: each file of recipes/ trains for the same time on the same images.

Only one rival trains at a time. Meanwhile, those in the other lanes read their data, compile, or are being scored.
"""

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from benchmarks.common import Row, print_table
from benchmarks.gpu.rival import Rival, Track, run_rival
from benchmarks.gpu.trial import Part, Trial
from benchmarks.gpu.worker import Worker
from ddpm_trainer.config.given import TRAIN_SECTIONS, from_flags
from ddpm_trainer.config.objectives import PerceptualOptions
from ddpm_trainer.config.section import fields_of
from ddpm_trainer.core.cpu import usable_cores
from ddpm_trainer.core.hub import model_file
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.weights.loss_network import open_loss_network

FOLDER = Path(__file__).parent / "recipes"
RIVALS = (
    *("64px", "64px-compiled-captured", "64px-no-mixture", "64px-30m", "64px-head-start", "64px-clean-guided"),
    *("64px-compiled", "128px", "256px-latent", "64px-deterministic", "64px-eager"),
)
"""In the order in which they start. Those that compile have others to wait behind, and the eager one a quiet CPU."""

_LANES = 3  # one trains, one may be compiling, and one is scored and starts the next
_LANES_IN_A_REHEARSAL = 2
_SECONDS_IN_A_REHEARSAL = 0.4

# Guesses at what the race spends besides training. The times in each rival's row show what it really was.
_SECONDS_AT_THE_ENDS = 50  # before the first turn and after the last
_SECONDS_IN_A_TURN = 13  # timing the step, recording graphs, saving and sampling
_SECONDS_TO_ENCODE = 40
_LEAST_SECONDS_OF_TRAINING = 5
_SECONDS_TO_CLOSE = 5

_COLUMNS = ("parameters", "steps", "seconds", "images_per_second", "frechet", "coverage", "recall", "copies", "colour")


def find_rivals(names: Sequence[str]) -> list[Rival]:
    """Return ours by name and a user's by path, or without any names all of ours."""
    rivals = [Rival(FOLDER / f"{name}.toml" if name in RIVALS else Path(name).absolute()) for name in names or RIVALS]
    if missing := [rival.path.name for rival in rivals if not rival.path.is_file()]:
        raise TrainerError(f"{missing[0]} is neither a file nor one of {', '.join(RIVALS)}.")
    if len({rival.name for rival in rivals}) < len(rivals):
        raise TrainerError("Two rivals have the same name.")
    return rivals


def seconds_for_each(rivals: Sequence[Rival], seconds: float) -> float:
    """Return how long each can train, in a race that may take `seconds` in all."""
    encoding = _SECONDS_TO_ENCODE * any("vae" in rival.settings for rival in rivals)
    return (seconds - _SECONDS_AT_THE_ENDS - encoding) / len(rivals) - _SECONDS_IN_A_TURN


def race_recipes(trial: Trial, seconds: float) -> Iterator[Row]:
    """Yield each rival's rows, and write recipes.md. Failures come last, since the first of them ends a part."""
    end = time.monotonic() + seconds - _SECONDS_TO_CLOSE
    if trial.photographs is None:
        yield {"skipped": "it needs --data"}
        return
    trial, rivals = trial.with_stand_ins(), []
    for rival in find_rivals(trial.rivals):
        if obstacle := _obstacle(rival, trial):
            yield {"skipped": f"{rival.name}, since {obstacle}"}
        else:
            rivals.append(rival)
    if not rivals:
        return
    each = _SECONDS_IN_A_REHEARSAL if trial.is_rehearsal else seconds_for_each(rivals, seconds)
    if not (trial.minutes or trial.is_rehearsal) and each < _LEAST_SECONDS_OF_TRAINING:
        yield {
            "failed": f"{seconds:.0f} s are too few for {len(rivals)} rivals. Give more --seconds or fewer --rivals."
        }
        return
    track = Track(trial.minutes or each / 60, _LANES_IN_A_REHEARSAL if trial.is_rehearsal else _LANES, time.time())
    yield {"rivals": len(rivals), "seconds_for_each": 60 * track.minutes}

    rows, failures = [], []
    for rival, row in _run_in_lanes(rivals, trial, track, end):
        if "failed" in row:
            failures.append(f"{rival.name}: {row['failed']}")
        else:
            rows.append(row)
            _write_table(rows, trial.out / "recipes.md")
            yield row
    if failures:
        yield {"failed": "; ".join(failures)}


def _obstacle(rival: Rival, trial: Trial) -> str | None:
    """Return why a rival cannot run here."""
    settings = rival.settings
    if unknown := settings.keys() - fields_of(TRAIN_SECTIONS).keys():
        return f"this version has no setting {min(unknown)}"
    flags = {"config": str(rival.path), "loss_network": trial.loss_network}
    if (losses := from_flags(flags).section(PerceptualOptions)).are_on:
        try:
            open_loss_network(losses)
        except TrainerError as error:
            return f"it needs --loss-network, a folder with a ResNet-18. {error}"
    if "vae" in settings:
        try:
            model_file(vae := trial.vae or settings["vae"], "config.json", "vae/config.json")
        except OSError:
            return f"it needs --vae, a folder with an autoencoder. {vae} is not on this machine."
    return None


def _run_in_lanes(rivals: Sequence[Rival], trial: Trial, track: Track, end: float) -> Iterator[tuple[Rival, Row]]:
    """Yield the rows of each rival as they come. A lane keeps its process, and so its imports, until a rival fails."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, usable_cores() // track.lanes)))
    free: SimpleQueue[Worker] = SimpleQueue()
    found: SimpleQueue[tuple[Rival, Row] | None] = SimpleQueue()

    def run(rival: Rival) -> None:
        worker, left = free.get(), end - time.monotonic()
        part = Part(f"recipes: {rival.name}", partial(run_rival, rival=rival, track=track))
        try:
            for row in worker.run(part, left, left) if left > 0 else [{"failed": "no time was left"}]:
                found.put((rival, row))
        finally:
            free.put(worker)
            found.put(None)

    with ExitStack() as workers, ThreadPoolExecutor(track.lanes) as pool:
        for _ in range(min(track.lanes, len(rivals))):
            free.put(workers.enter_context(Worker(trial)).started())
        runs = [pool.submit(run, rival) for rival in rivals]
        for _ in rivals:
            yield from iter(found.get, None)
        for each in runs:
            each.result()


def _write_table(rows: Sequence[Row], path: Path) -> None:
    facts = {row["rival"]: row for row in rows if "steps" in row}
    scored = {row["samples"]: facts[row["rival"]] | row for row in rows if "samples" in row}
    with path.open("w") as file, redirect_stdout(file):
        cells = ([name, *(_cell(row.get(column)) for column in _COLUMNS)] for name, row in sorted(scored.items()))
        print_table(["rival", *_COLUMNS], cells)


def _cell(value: float | None) -> str:
    return "none" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
