"""Resident memory over 20,000 steps of the tiny recipe, with a milestone every 500.

    python -m benchmarks.memory

It reads the memory late in each tenth of the run, between two milestones.
"""

import sys
import tempfile
from collections.abc import Container, Mapping
from typing import Any, TextIO

import psutil

from benchmarks.common import new_parser, silenced, trainer_for
from ddpm_trainer import Hook, Trainer

_JOB = {"recipe": "tiny", "image_size": 8, "threads": 1, "keep": 2}
_READINGS = 10
_PLACE_IN_A_STRETCH = 0.9


class MemoryGauge(Hook):
    """Prints this process's resident memory at some steps."""

    def __init__(self, steps: Container[int], output: TextIO) -> None:
        self._steps = steps
        self._output = output

    def on_log(self, trainer: Trainer, row: Mapping[str, Any]) -> None:
        if trainer.step in self._steps:
            megabytes = psutil.Process().memory_info().rss / 1e6
            print(f"step {trainer.step:,}: {megabytes:.1f} MB", file=self._output, flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--save-every", type=int, default=500)
    flags = parser.parse_args(arguments)
    if flags.steps < _READINGS:
        parser.error(f"--steps must be at least {_READINGS}, the number of readings.")
    stretch = flags.steps // _READINGS
    gauge = MemoryGauge(range(round(_PLACE_IN_A_STRETCH * stretch), flags.steps + 1, stretch), sys.stdout)
    with tempfile.TemporaryDirectory() as out, silenced():
        trainer_for(_JOB | {"out": out, "steps": flags.steps, "save_every": flags.save_every}, hooks=[gauge]).train()


if __name__ == "__main__":
    main()
