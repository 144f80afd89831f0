"""Callbacks that look at samples for what the loss does not show: copies of the data, and mode collapse."""

from functools import cached_property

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


class SampleWatch(Callback):
    """Looks at a few samples from the EMA weights at each milestone, and warns of the first fault that it finds."""

    def __init__(self, model: DiffusionModel, dataset: Dataset) -> None:
        self._model = model
        self._dataset = dataset
        self._has_warned = False

    def on_sample(self, run: Run, record: StepRecord) -> None:
        if self._has_warned or not (record.milestone and run.config.output.num_samples and self._is_due(run)):
            return
        with warning_of_failure("The check of the samples"), run.state.ema_weights():
            if fault := self._find_fault(self._draw()):
                warn(f"At step {run.state.step}, {fault}")
                self._has_warned = True

    def _is_due(self, run: Run) -> bool:
        return True

    def _find_fault(self, samples: np.ndarray) -> str | None:
        """Return what is wrong with uint8 [n, height, width, channels] samples, and what to do about it."""
        raise NotImplementedError

    def _draw(self) -> np.ndarray:
        model, seed = self._model, EvaluateOptions().seed
        request = plan_scored_samples(model, _SAMPLES_CHECKED, seed, model.spec.sampling, self._dataset.training)
        return np.concatenate([sample_bytes(model, request, indices) for indices in request.batches()])


class CopyWatch(SampleWatch):
    """Warns if samples copy training images, once the run has seen those often."""

    def _is_due(self, run: Run) -> bool:
        examples_seen = run.state.step * (run.config.schedule.stored_options.batch_size or 0)
        return examples_seen / len(self._dataset.training.distinct) >= EPOCHS_BEFORE_COPYING

    def _find_fault(self, samples: np.ndarray) -> str | None:
        training = self._dataset.training
        share = check_copies(samples, training.store.pixels, training.rows[training.distinct]).share or 0.0
        if share < _COPIES_WORTH_A_WARNING:
            return None
        return (
            f"{share:.0%} of the samples are copies of training images. "
            "An earlier milestone gives newer pictures, and more images would put copying off."
        )


class CollapseWatch(SampleWatch):
    """Warns if samples are far more alike than the training images, as a critic can make them.

    Variety is the share of the detail that the images' mean lacks. One face in many colours therefore has little.
    """

    @cached_property
    def _variety_of_data(self) -> float:
        return 1 - alignment(self._dataset.stream)

    def _find_fault(self, samples: np.ndarray) -> str | None:
        images = rearrange(torch.from_numpy(samples).float(), "n h w c -> n c h w")
        are_identical = (samples == samples[0]).all()  # as when all are black, with no detail to be aligned
        variety = 0.0 if are_identical else (1 - alignment_of([images])) / self._variety_of_data
        if variety >= _LEAST_VARIETY:
            return None
        return (
            f"the samples have only {variety:.0%} of the training images' variety, which is a sign of mode collapse. "
            "If the next grids are no more varied, start again with a lower --critic-loss and another --out."
        )
