"""The default job's step alone and beside a busy process, with threads that always spin, and with ours.

    python -m benchmarks.sharing

Each kind has a process of its own, and the two take turns. A turn's first steps are not timed, since the trainer looks
at the machine only twice a second.
"""

import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

from benchmarks.common import hide_gpus, new_parser, print_table, silenced, trainer_for
from ddpm_trainer import Hook, Trainer

KINDS = {"Always spinning": {"GOMP_SPINCOUNT": "300000"}, "Ours": {}}
"""Each kind's environment. That number is OpenMP's own default, and naming it keeps the trainer from interfering."""


class TakingTurns(Hook):
    """Waits to be told to go on, lets steps settle for a time, and reports their mean over twice that time."""

    def __init__(self, pipe: Connection, seconds: float) -> None:
        self._pipe = pipe
        self._seconds = seconds
        self._timed_from = -math.inf
        self._stamps = [-math.inf]

    def on_log(self, trainer: Trainer, row: Mapping[str, Any]) -> None:
        if (now := time.perf_counter()) >= self._timed_from:
            self._stamps.append(now)
        if self._stamps and now > self._stamps[0] + 2 * self._seconds:
            self._pipe.send((now - self._stamps[0]) / (len(self._stamps) - 1))
            if not self._pipe.recv():
                trainer.pause()
            self._timed_from, self._stamps = time.perf_counter() + self._seconds, []


def train_in_turns(pipe: Connection, seconds: float, recipe: str | None) -> None:
    with tempfile.TemporaryDirectory() as out, silenced():
        trainer_for({"out": out, "recipe": recipe, "steps": 1000}, [TakingTurns(pipe, seconds)]).train()


@contextmanager
def beside_a_busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            yield
        finally:
            busy.kill()


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="of settling in each turn")
    parser.add_argument("--recipe", help="in place of the default job")
    flags = parser.parse_args(arguments)
    hide_gpus()
    spawn = multiprocessing.get_context("spawn")
    pipes = {}
    for kind, environment in KINDS.items():
        pipes[kind], other_end = spawn.Pipe()
        with patch.dict(os.environ, environment):
            spawn.Process(target=train_in_turns, args=(other_end, flags.seconds, flags.recipe)).start()
        other_end.close()
    for pipe in pipes.values():
        pipe.recv()  # the first step

    times: dict[tuple[str, bool], list[float]] = defaultdict(list)
    for _ in range(flags.turns):
        for is_shared in (False, True):
            with beside_a_busy_process() if is_shared else nullcontext():
                for kind, pipe in pipes.items():
                    pipe.send(obj=True)
                    times[kind, is_shared].append(1e3 * pipe.recv())
    for pipe in pipes.values():
        pipe.send(obj=False)
    for process in spawn.active_children():
        process.join()
    means = {kind: [statistics.mean(times[kind, is_shared]) for is_shared in (False, True)] for kind in pipes}
    rows = ([kind, f"{alone:.1f}", f"{shared:.1f}", f"{shared / alone:.2f}"] for kind, (alone, shared) in means.items())
    print_table(["Threads", "ms alone", "ms beside it", "Times as slow"], rows)


if __name__ == "__main__":
    main()
