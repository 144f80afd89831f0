"""A callback that looks at samples for what the loss does not show: copies of the data, and mode collapse."""

from functools import cached_property

import numpy as np
import torch
from einops import rearrange

from ddpm_trainer.commands.originals import Lineage, bases_of
from ddpm_trainer.core.console import warn
from ddpm_trainer.data.alignment import alignment, alignment_of
from ddpm_trainer.data.dataset import Dataset
from ddpm_trainer.evaluation.copies import Originals
from ddpm_trainer.evaluation.copying import measure_copying
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.storage.copying import is_copying
from ddpm_trainer.training.callbacks.base import Callback, warning_of_failure
from ddpm_trainer.training.run import Run

_FIRST_SAMPLES = 32
_LEAST_VARIETY = 0.65  # of the data's. Healthy runs on cats keep 0.78 or more, and collapsed ones 0.56 or less.


class SampleWatch(Callback):
    """Measures the share of copies at each milestone, from the EMA weights. Each fault gets one warning in a launch."""

    def __init__(self, model: DiffusionModel, dataset: Dataset, originals: Originals, cache_dir: str | None) -> None:
        self._model = model
        self._dataset = dataset
        self._originals = originals
        self._cache_dir = cache_dir
        self._share: float | None = None
        self._warns_of_copies = True
        self._warns_of_collapse = bool(model.spec.perceptual and model.spec.perceptual.critic_weight)

    def announce(self, run: Run) -> None:
        if not self._originals.can_tell:
            warn("The training images are all one picture, so the run cannot be checked for copies of it.")

    def measure(self, run: Run) -> dict[str, float]:
        self._share = None
        if not (run.config.output.num_samples and self._originals.can_tell):
            return {}
        with warning_of_failure("The check of the samples"), run.state.ema_weights():
            # Once a run has copied, a few samples without a copy would more likely be luck than a recovery.
            is_suspected = any(run.state.metadata.copies.values())
            found = measure_copying(
                self._model,
                self._dataset.training,
                self._lineage.are_copies,
                _FIRST_SAMPLES,
                is_suspected=is_suspected,
            )
            self._share = found.share
            if self._warns_of_collapse:
                self._look_for_collapse(found.samples[:_FIRST_SAMPLES], run.state.step)
        return {} if self._share is None else {"copies": self._share}

    def before_milestone_save(self, run: Run) -> None:
        metadata, share, self._share = run.state.metadata, self._share, None
        if share is None:
            return
        metadata.copies[metadata.milestone] = share
        metadata.bases_searched = self._lineage.bases.lost is None
        if self._warns_of_copies and is_copying(metadata.copies):
            self._warns_of_copies = False
            warn(
                f"At step {run.state.step}, {share:.0%} of the samples are copies of training "
                "images. `sample` and `export` take the last milestone that does not copy. More images would help."
            )

    @cached_property
    def _lineage(self) -> Lineage:
        bases = bases_of(self._model.spec, self._cache_dir)
        if bases.lost:
            warn(f"The samples are searched only for copies of this run's own images. {bases.lost}")
        return Lineage(self._dataset, self._originals, bases)

    @cached_property
    def _variety_of_data(self) -> float:
        return 1 - alignment(self._dataset.stream)

    def _look_for_collapse(self, samples: np.ndarray, step: int) -> None:
        """Warn of samples that are far more alike than the training images, as a critic can make them.

        Variety is the share of the detail that the images' mean lacks. One face in many colours therefore has little.
        """
        images = rearrange(torch.from_numpy(samples).float(), "n h w c -> n c h w")
        are_identical = (samples == samples[0]).all()  # as when all are black, with no detail to be aligned
        variety = 0.0 if are_identical else (1 - alignment_of([images])) / self._variety_of_data
        if variety < _LEAST_VARIETY:
            self._warns_of_collapse = False
            warn(
                f"At step {step}, the samples have only {variety:.0%} of the training images' variety, which is a sign "
                "of mode collapse. If the next grids are no more varied, start again with a lower --critic-loss and "
                "another --out."
            )
