"""A callback that looks at samples for what the loss does not show: copies of the data, and mode collapse."""

from collections.abc import Iterable
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from einops import rearrange

from ddpm_trainer.config.commands import EvaluateOptions
from ddpm_trainer.config.small_sets import EPOCHS_BEFORE_COPYING
from ddpm_trainer.core.console import warn
from ddpm_trainer.data.alignment import alignment, alignment_of
from ddpm_trainer.data.dataset import Dataset
from ddpm_trainer.evaluation.copies import check_copies
from ddpm_trainer.evaluation.scoring import plan_scored_samples, sample_bytes
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.training.callbacks.base import Callback, StepRecord, warning_of_failure
from ddpm_trainer.training.run import Run

_SAMPLES_CHECKED = 32
_COPIES_WORTH_A_WARNING = 0.05
_LEAST_VARIETY = 0.65  # of the data's. Healthy runs on cats keep 0.78 or more, and collapsed ones 0.56 or less.


class SampleCheck(Protocol):
    """A test of samples for one fault."""

    def is_due(self, run: Run) -> bool:
        """Return whether the fault can have appeared by now."""

    def find_fault(self, samples: np.ndarray) -> str | None:
        """Return what is wrong with uint8 [n, height, width, channels] samples, and what to do about it."""


class SampleWatch(Callback):
    """Draws a few samples from the EMA weights at each milestone, for all the checks. Each of those warns only once."""

    def __init__(self, model: DiffusionModel, dataset: Dataset, checks: Iterable[SampleCheck]) -> None:
        self._model = model
        self._dataset = dataset
        self._checks = list(checks)

    def on_sample(self, run: Run, record: StepRecord) -> None:
        if not (record.milestone and run.config.output.num_samples):
            return
        if not (due := [check for check in self._checks if check.is_due(run)]):
            return
        with warning_of_failure("The check of the samples"), run.state.ema_weights():
            samples = self._draw()
            for check in due:
                self._apply(check, samples, run.state.step)

    def _apply(self, check: SampleCheck, samples: np.ndarray, step: int) -> None:
        with warning_of_failure("A check of the samples"):  # the others still run
            if fault := check.find_fault(samples):
                warn(f"At step {step}, {fault}")
                self._checks.remove(check)

    def _draw(self) -> np.ndarray:
        model, seed = self._model, EvaluateOptions().seed
        request = plan_scored_samples(model, _SAMPLES_CHECKED, seed, model.spec.sampling, self._dataset.training)
        return np.concatenate([sample_bytes(model, request, indices) for indices in request.batches()])


class CopyCheck:
    """Finds samples that copy training images, once the run has seen those often."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def is_due(self, run: Run) -> bool:
        examples_seen = run.state.step * (run.config.schedule.stored_options.batch_size or 0)
        return examples_seen / len(self._dataset.training.distinct) >= EPOCHS_BEFORE_COPYING

    def find_fault(self, samples: np.ndarray) -> str | None:
        training = self._dataset.training
        share = check_copies(samples, training.store.pixels, training.rows[training.distinct]).share or 0.0
        if share < _COPIES_WORTH_A_WARNING:
            return None
        return (
            f"{share:.0%} of the samples are copies of training images. "
            "An earlier milestone gives newer pictures, and more images would put copying off."
        )


class CollapseCheck:
    """Finds samples that are far more alike than the training images, as a critic can make them.

    Variety is the share of the detail that the images' mean lacks. One face in many colours therefore has little.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def is_due(self, run: Run) -> bool:
        return True

    @cached_property
    def _variety_of_data(self) -> float:
        return 1 - alignment(self._dataset.stream)

    def find_fault(self, samples: np.ndarray) -> str | None:
        images = rearrange(torch.from_numpy(samples).float(), "n h w c -> n c h w")
        are_identical = (samples == samples[0]).all()  # as when all are black, with no detail to be aligned
        variety = 0.0 if are_identical else (1 - alignment_of([images])) / self._variety_of_data
        if variety >= _LEAST_VARIETY:
            return None
        return (
            f"the samples have only {variety:.0%} of the training images' variety, which is a sign of mode collapse. "
            "If the next grids are no more varied, start again with a lower --critic-loss and another --out."
        )
