"""From 100,000 to 1,000,000 image files: the cache build, a warm start, the step, and private memory.

python benchmarks/scale.py      (needs 5 GB and a million inodes in the temporary folder)
"""

import io
import multiprocessing
import os
import resource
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

FEW, MANY, REPEATS = 100_000, 1_000_000, 3


def add_files(folder: Path, first: int, last: int) -> None:
    random = np.random.default_rng(first)
    for index in range(first, last):
        subfolder = folder / str(index // 1000)
        if index % 1000 == 0:
            subfolder.mkdir(parents=True)
        Image.fromarray(random.integers(0, 256, (16, 16, 3), np.uint8)).save(
            subfolder / f"{index}.png", compress_level=0
        )


def private_megabytes() -> float:
    """Anonymous memory. The mapped cache is the system's to share and to drop."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1000


def build(data: Path, cache: Path) -> str:
    from ddpm_trainer.config.data import ReadingOptions
    from ddpm_trainer.data.cache import open_store

    began = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        count = len(open_store(str(data), ReadingOptions(image_size=16, channels=3, cache_dir=str(cache))))
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    return f"build {seconds:.1f} s ({1e6 * seconds / count:.0f} us a file, peak {peak:.0f} MB)"


def train(data: Path, cache: Path, out: Path) -> str:
    import torch._dynamo  # noqa: F401 - so that this import is not timed as part of the start

    from ddpm_trainer import Hook
    from ddpm_trainer.commands.train import assemble
    from ddpm_trainer.config.toml import read_recipe

    class Timing(Hook):
        def after_step(self, trainer: object) -> None:
            times.append(time.perf_counter())

    times: list[float] = []
    places = {"data": str(data), "cache_dir": str(cache), "out": str(out)}
    began = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        trainer = assemble(
            [read_recipe("tiny"), places | {"image_size": [16, 16], "channels": 3, "steps": 400, "num_samples": 0}]
        )
        start = time.perf_counter() - began
        trainer._hooks.append(Timing())
        trainer.train()
    step = 1000 * statistics.median(later - earlier for earlier, later in pairwise(times))
    return f"warm start {start:.2f} s, step {step:.1f} ms, private memory {private_megabytes():.0f} MB"


def in_a_fresh_process(work: Callable[..., str], *arguments: object) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        folders = {FEW: work / "data/first", MANY: work / "data"}
        add_files(work / "data/first", 0, FEW)
        add_files(work / "data/rest", FEW, MANY)
        os.sync()  # or the builds would compete with the writing of the files
        # The sizes take turns, so that a drift in the machine's speed shows as one.
        for count, cache in ((FEW, "cache"), (MANY, "cache"), (FEW, "another cache")):
            print(f"{count:,} files: {in_a_fresh_process(build, folders[count], work / cache)}", flush=True)
        for turn, count in enumerate([FEW, MANY] * REPEATS):
            result = in_a_fresh_process(train, folders[count], work / "cache", work / f"run-{turn}")
            print(f"{count:,} files: {result}", flush=True)
