"""The callbacks of every run: validation, grids of samples and the report, and the order of them all."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from ddpm_trainer.core.console import warn
from ddpm_trainer.core.images import to_grid
from ddpm_trainer.core.randomness import Purpose, seed_globals
from ddpm_trainer.report.page import write_report
from ddpm_trainer.storage.checkpoints import read_checkpoint, to_plain
from ddpm_trainer.storage.layout import write_grid
from ddpm_trainer.training.callbacks.base import Callback, StepRecord, warning_of_failure
from ddpm_trainer.training.callbacks.loggers import Loggers
from ddpm_trainer.training.callbacks.progress import Progress
from ddpm_trainer.training.feeds import count_examples, to_device
from ddpm_trainer.training.loaders import shield_workers
from ddpm_trainer.training.replica import scalars_of
from ddpm_trainer.training.run import Run

SampleGrid = Callable[[int, int], Image.Image]
"""The number of images and the run's seed -> a picture of that many samples."""

_BATCH_SIZE = 16  # which bounds the memory for any number of images


class Validator(Callback):
    """Averages the model's scalars over held-out batches, from the EMA weights and with the same noise each time."""

    def __init__(self, batches: Iterable[Any]) -> None:
        shield_workers(batches)
        self._batches = batches

    def measure(self, run: Run) -> dict[str, float]:
        device = run.distributed.device
        sums: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        with warning_of_failure("Validation"), run.state.ema_weights():
            seed_globals(run.config.seed, Purpose.HELD_OUT, 0, device)
            for batch in self._batches:
                examples = count_examples(batch) or 1
                for name, value in scalars_of(run.state.model(to_device(batch, device)), device).items():
                    sums[name] += examples * float(value)
                    counts[name] += examples
            return {name: total / counts[name] for name, total in sums.items()}
        return {}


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


class Report(Callback):
    """Writes the report at each milestone, and repeats its warning on the terminal, once in a launch."""

    def on_start(self, run: Run, closing: ExitStack) -> None:
        self._has_warned = False
        if run.state.metadata.milestone:  # the report may be missing, or show what has just been set aside
            self._write(run)

    def on_sample(self, run: Run, record: StepRecord) -> None:
        if record.milestone:
            self._write(run)

    def _write(self, run: Run) -> None:
        with warning_of_failure("Writing the report"):
            warning = write_report(run.folder, run.config.stored(), run.state.step, run.state.metadata.held_out_since)
            # While the training loss is up too, the cause is not overfitting.
            if warning and not self._has_warned and not run.state.streaks.high:
                self._has_warned = True
                warn(warning)


def with_standard_callbacks(
    given: Sequence[Callback], model: nn.Module, validation: Iterable[Any] | None
) -> list[Callback]:
    """Return the given callbacks among the standard ones: first those that measure and sample, then those that show."""
    callbacks: list[Callback] = [] if validation is None else [Validator(validation)]
    callbacks += given
    if hasattr(model, "sample") and not any(isinstance(callback, SampleGrids) for callback in given):
        callbacks.append(SampleGrids(partial(sample_in_batches, model)))
    return [*callbacks, Loggers(), Progress(), Report()]
