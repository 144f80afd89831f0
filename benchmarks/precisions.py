"""The whole step's time on a GPU, in each precision and compiled, for the default job and some recipes.

python -m benchmarks.precisions [PATTERN]
"""

import argparse
import re
import statistics
import tempfile
import time
from itertools import pairwise

import torch

from ddpm_trainer import Hook, Trainer
from ddpm_trainer.commands.train import assemble
from ddpm_trainer.config.run import SECTIONS
from ddpm_trainer.config.section import check
from ddpm_trainer.config.toml import read_recipe

BF16 = {"mixed_precision": "bf16"}
JOBS = {
    "Default, fp32": {},
    "Default, fp16": {"mixed_precision": "fp16"},
    "Default, bf16": BF16,
    "Default, bf16, compiled": BF16 | {"compile": True},
    **{f"`{name}`, bf16": BF16 | read_recipe(name) | {"channels": 3} for name in ("ddpm", "64px", "128px")},
}
SETTLING, TIMED = 10, 30


class Clock(Hook):
    """Each step waits for the device once, so the time between two rows is that of a whole step."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def on_log(self, trainer: Trainer, row: dict) -> None:
        self.times.append(time.perf_counter())


def measure(flags: dict) -> list[str]:
    torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as out:
        trainer = assemble([check(flags, SECTIONS), {"out": out, "stop_at_step": SETTLING + TIMED + 1}])
        trainer._hooks.append(clock := Clock())
        trainer.train()
    spans = [later - earlier for earlier, later in pairwise(clock.times)]
    step, batch = statistics.median(spans[SETTLING:-1]), trainer._setup.feed.batch_size
    size, memory = sum(each.numel() for each in trainer.model.network.parameters()), torch.cuda.max_memory_allocated()
    return [f"{size / 1e6:.1f}M", str(batch), f"{1e3 * step:.0f}", f"{batch / step:,.0f}", f"{memory / 2**30:.1f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="only the jobs whose name matches")
    pattern = parser.parse_args().pattern
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    print("| Job | Parameters | Batch | ms a step | Images/s | Peak GiB |")
    for name, flags in JOBS.items():
        if re.search(pattern, name):
            print(f"| {' | '.join([name, *measure(flags)])} |")
