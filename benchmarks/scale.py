"""From 100,000 to 1,000,000 image files: the cache build, a warm start, the step, and private memory.

    python -m benchmarks.scale

It needs Linux, and 5 GB and a million inodes in the temporary folder. Each measurement has a fresh process, which
imports this module, so torch is imported only inside `train`: it would be most of a build's memory.
"""

import argparse
import io
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image

from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.data.cache import open_store

_SIDE = 16
_FILES_IN_A_FOLDER = 1000


def add_files(folder: Path, numbers: range) -> None:
    """Write a PNG file of noise for each number."""
    random = np.random.default_rng(numbers.start)
    for number in numbers:
        subfolder = folder / str(number // _FILES_IN_A_FOLDER)
        subfolder.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(random.integers(0, 256, (_SIDE, _SIDE, 3), np.uint8))
        picture.save(subfolder / f"{number}.png", compress_level=0)


def status_megabytes(field: str) -> float:
    """Return one of this process's sizes in /proc."""
    lines = Path("/proc/self/status").read_text().splitlines()
    kilobytes = next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))
    return kilobytes / 1000


def build(data: Path, cache: Path) -> str:
    """Decode the files into the cache, and describe what that took."""
    reading = ReadingOptions(image_size=(_SIDE, _SIDE), channels=3, cache_dir=str(cache))
    began = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        count = len(open_store(str(data), reading))
    seconds = time.perf_counter() - began
    peak = status_megabytes("VmHWM")
    return f"build of {count:,} in {seconds:.1f} s ({1e6 * seconds / count:.0f} us a file, peak {peak:.0f} MB)"


def train(data: Path, cache: Path, out: Path, steps: int) -> str:
    """Train the tiny recipe from a cache that is already built, and describe what that took."""
    import torch._dynamo  # noqa: F401 - so that this import is not timed as part of the start

    from benchmarks.common import silenced, trainer_for
    from ddpm_trainer import Hook, Trainer

    class Gauge(Hook):
        """The time of each step, and the anonymous memory at the last. The mapped cache is the system's to drop."""

        def __init__(self) -> None:
            self.times: list[float] = []
            self.private_megabytes = 0.0

        def after_step(self, trainer: Trainer) -> None:
            self.times.append(time.perf_counter())
            if trainer.step == trainer.total_steps:
                self.private_megabytes = status_megabytes("RssAnon")

    gauge = Gauge()
    job = {"recipe": "tiny", "image_size": _SIDE, "channels": 3, "steps": steps, "num_samples": 0}
    places = {"data": str(data), "cache_dir": str(cache), "out": str(out)}
    with silenced():
        began = time.perf_counter()
        trainer = trainer_for(job | places, hooks=[gauge])
        start = time.perf_counter() - began
        trainer.train()
    step = statistics.median(later - earlier for earlier, later in pairwise(gauge.times))
    return f"warm start {start:.2f} s, step {1e3 * step:.1f} ms, private memory {gauge.private_megabytes:.0f} MB"


def in_a_fresh_process(work: Callable[..., str], *arguments: object) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--few", type=int, default=100_000, help="files in the smaller set")
    parser.add_argument("--many", type=int, default=1_000_000, help="files in the larger set, which holds the smaller")
    parser.add_argument("--repeats", type=int, default=3, help="launches on each set")
    parser.add_argument("--steps", type=int, default=400, help="in each launch")
    flags = parser.parse_args(arguments)
    few, many = flags.few, flags.many
    if not 0 < few < many or flags.steps < 2:
        parser.error("--few must lie between 0 and --many, and --steps must be at least 2.")
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        folders = {few: work / "data/first", many: work / "data"}
        add_files(work / "data/first", range(few))
        add_files(work / "data/rest", range(few, many))
        os.sync()  # or the builds would compete with the writing of the files
        # The sizes take turns, so that a drift in the machine's speed shows as one.
        for count, cache in ((few, "cache"), (many, "cache"), (few, "another cache")):
            result = in_a_fresh_process(build, folders[count], work / cache)
            print(f"{count:,} files: {result}", flush=True)
        for turn, count in enumerate([few, many] * flags.repeats):
            result = in_a_fresh_process(train, folders[count], work / "cache", work / f"run-{turn}", flags.steps)
            print(f"{count:,} files: {result}", flush=True)


if __name__ == "__main__":
    main()
