"""The whole step's time on a GPU, in each precision and compiled, for the default job and some recipes.

    python -m benchmarks.precisions [PATTERN] [--device cpu]

On a CPU there is no peak of memory to report, and the recipes need a small --batch-size.
"""

import re
import statistics
import tempfile
import time
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch

from benchmarks.common import (
    batch_size_of,
    hide_gpus,
    machine_name,
    network_size,
    new_parser,
    print_table,
    silenced,
    trainer_for,
)
from ddpm_trainer import Hook, Trainer

_BF16 = {"mixed_precision": "bf16"}
JOBS: dict[str, dict[str, Any]] = {
    "Default, fp32": {"mixed_precision": "no"},
    "Default, fp16": {"mixed_precision": "fp16"},
    "Default, bf16": _BF16,
    "Default, bf16, compiled": {**_BF16, "compile": True},
    **{f"`{recipe}`, bf16": {**_BF16, "recipe": recipe, "channels": 3} for recipe in ("ddpm", "64px", "128px")},
}
_HEADER = ["Job", "Parameters", "Batch", "ms a step", "Images/s", "Peak GiB"]
_GIB = 2**30


class Clock(Hook):
    """The time of each row. A step waits for the device once, so a whole step lies between two rows."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_log(self, trainer: Trainer, row: Mapping[str, Any]) -> None:
        self.times.append(time.perf_counter())


def measure(flags: Mapping[str, Any], device: str, settling_steps: int, timed_steps: int) -> list[str]:
    """Return one job's cells of the table."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    clock = Clock()
    last_step = settling_steps + timed_steps + 1  # which saves, and so is not timed
    with tempfile.TemporaryDirectory() as out, silenced():
        trainer = trainer_for({**flags, "out": out, "stop_at_step": last_step}, hooks=[clock])
        trainer.train()
    times = clock.times[settling_steps - 1 : -1]
    step = statistics.median(later - earlier for earlier, later in pairwise(times))
    batch_size = batch_size_of(trainer)
    return [
        f"{network_size(trainer) / 1e6:.1f}M",
        str(batch_size),
        f"{1e3 * step:.0f}",
        f"{batch_size / step:,.0f}",
        f"{torch.cuda.max_memory_allocated() / _GIB:.1f}" if device == "cuda" else "-",
    ]


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the jobs whose name matches")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--settling-steps", type=int, default=10, help="untimed, at the start of each job")
    parser.add_argument("--timed-steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, help="in place of each job's own")
    flags = parser.parse_args(arguments)
    if min(flags.settling_steps, flags.timed_steps) < 1:
        parser.error("--settling-steps and --timed-steps must be at least 1.")
    if flags.device == "cpu":
        hide_gpus()
    elif not torch.cuda.is_available():
        parser.error("There is no GPU. To time the CPU, give --device cpu.")
    print(f"{machine_name(flags.device)} with torch {torch.__version__}")
    rows = (
        [name, *measure(job | {"batch_size": flags.batch_size}, flags.device, flags.settling_steps, flags.timed_steps)]
        for name, job in JOBS.items()
        if re.search(flags.pattern, name)
    )
    print_table(_HEADER, rows)


if __name__ == "__main__":
    main()
