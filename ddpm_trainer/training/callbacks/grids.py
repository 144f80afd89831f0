"""Grids of samples at each milestone and preview."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ddpm_trainer.core.images import to_grid
from ddpm_trainer.core.randomness import Purpose, seed_globals
from ddpm_trainer.storage.checkpoints import read_checkpoint, to_plain
from ddpm_trainer.storage.grids import write_grid
from ddpm_trainer.training.callbacks.base import Callback, StepRecord, warning_of_failure
from ddpm_trainer.training.run import Run

SampleGrid = Callable[[int, int], Image.Image]
"""The number of images and the run's seed -> a picture of that many samples."""

_BATCH_SIZE = 16  # which bounds the memory for any number of images


def sample_in_batches(model: Any, count: int, seed: int) -> Image.Image:
    """Return a square grid from a user's `sample(batch_size=n)`, which draws from the global generators."""
    sizes = [min(_BATCH_SIZE, count - first) for first in range(0, count, _BATCH_SIZE)]
    return to_grid(torch.cat([model.sample(batch_size=size).cpu() for size in sizes]))


class SampleGrids(Callback):
    """Writes sample-N.png and preview-STEP.png, from the EMA weights and with the same noise each time."""

    def __init__(self, sample_grid: SampleGrid) -> None:
        self._sample_grid = sample_grid

    def on_start(self, run: Run, closing: ExitStack) -> None:
        """Write the grid of each milestone that lacks one, as after a stop, from that milestone's own weights."""
        folder, state = run.folder, run.state
        missing = [number for number in folder.milestones() if not folder.grid(number).exists()]
        if not missing or not run.config.output.num_samples or run.start.resume is None:
            return
        present_weights = copy.deepcopy(to_plain(state.weights()))
        for number in missing:
            with warning_of_failure(f"Drawing {folder.grid(number).name}"):
                checkpoint = read_checkpoint(folder.milestone(number))
                state.load_weights(checkpoint, folder.milestone(number))
                self._write(run, folder.grid(number), checkpoint["step"])
        state.load_weights(present_weights, run.start.resume.path)

    def on_sample(self, run: Run, record: StepRecord) -> None:
        if run.config.output.num_samples:
            state = run.state
            path = run.folder.grid(state.metadata.milestone) if record.milestone else run.folder.preview(state.step)
            with warning_of_failure(f"Drawing {path.name}"):
                record.grid = self._write(run, path, state.step)

    def _write(self, run: Run, path: Path, step: int) -> Image.Image:
        with run.state.ema_weights():
            seed_globals(run.config.seed, Purpose.SAMPLE, 0, run.distributed.device)
            grid = self._sample_grid(run.config.output.num_samples, run.config.seed)
        write_grid(grid, path, step)
        return grid
