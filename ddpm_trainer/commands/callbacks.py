"""The callbacks that `ddpm-trainer train` adds to the standard ones, since they know of diffusion."""

import time
from pathlib import Path

import numpy as np

from ddpm_trainer.config.commands import EvaluateOptions
from ddpm_trainer.config.evaluation import ScoringSpec
from ddpm_trainer.config.small_sets import EPOCHS_BEFORE_COPYING
from ddpm_trainer.core.console import duration, say, warn
from ddpm_trainer.data.dataset import Dataset
from ddpm_trainer.evaluation.copies import check_copies
from ddpm_trainer.evaluation.features import Extractor
from ddpm_trainer.evaluation.scoring import Scorer, choose_reference, plan_scored_samples, sample_bytes
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.training.callbacks.base import Callback, StepRecord, warning_of_failure
from ddpm_trainer.training.run import Run
from ddpm_trainer.weights.autoguidance import GUIDE_SHARE

_SAMPLES_CHECKED_FOR_COPIES = 32
_COPIES_WORTH_A_WARNING = 0.05


class KeepGuide(Callback):
    """Marks the milestone that outlives --keep, as a guide: the last in the run's first fifth, or else the first."""

    def before_milestone_save(self, run: Run) -> None:
        metadata = run.state.metadata
        if run.state.step <= GUIDE_SHARE * run.config.schedule.total_steps or not metadata.guide:
            metadata.guide = metadata.milestone


class MilestoneScores(Callback):
    """Scores samples from the EMA weights at each milestone. The model must be on its device already."""

    def __init__(self, spec: ScoringSpec, model: DiffusionModel, dataset: Dataset, cache: Path) -> None:
        extractor = Extractor(spec.features, model.device)
        reference, self._reference_name = choose_reference(dataset, spec.score_samples)
        self._model = model
        self._scorer = Scorer(extractor, reference, spec.score_samples, cache)
        seed = EvaluateOptions().seed  # so that `evaluate` gives the same scores
        self._request = plan_scored_samples(model, spec.score_samples, seed, model.spec.sampling, reference)

    def announce(self, run: Run) -> None:
        """Say how long the scores will take, from timing one batch of samples."""
        batches = self._request.batches()
        extractor = self._scorer.extractor
        with run.state.ema_weights():
            began = time.perf_counter()
            extractor.of_batch(sample_bytes(self._model, self._request, batches[0]))
            seconds = len(batches) * (time.perf_counter() - began)
        say(
            f"Scores: {self._request.count} samples against {self._reference_name} by {extractor.name}, "
            f"about {duration(seconds)} a milestone"
        )

    def measure(self, run: Run) -> dict[str, float]:
        with warning_of_failure("Scoring"), run.state.ema_weights():
            batches = (sample_bytes(self._model, self._request, indices) for indices in self._request.batches())
            scores = self._scorer.score_batches(batches, self._request.count)
            return {name: value for name, value in scores.items() if value is not None}
        return {}


class CopyWatch(Callback):
    """Warns once if samples copy training images, at the milestones of a run that has seen them often."""

    def __init__(self, model: DiffusionModel, dataset: Dataset) -> None:
        self._model = model
        self._training = dataset.training
        self._has_warned = False

    def on_sample(self, run: Run, record: StepRecord) -> None:
        examples_seen = run.state.step * (run.config.schedule.stored_options.batch_size or 0)
        may_copy = examples_seen / len(self._training.distinct) >= EPOCHS_BEFORE_COPYING
        if self._has_warned or not (may_copy and record.milestone and run.config.output.num_samples):
            return
        with warning_of_failure("The check for copies"), run.state.ema_weights():
            share = self._share_of_copies() or 0.0
            self._has_warned = share >= _COPIES_WORTH_A_WARNING
            if self._has_warned:
                warn(
                    f"At step {run.state.step}, {share:.0%} of the samples are copies of training images. "
                    "An earlier milestone gives newer pictures, and more images would put copying off."
                )

    def _share_of_copies(self) -> float | None:
        model, training = self._model, self._training
        seed = EvaluateOptions().seed
        request = plan_scored_samples(model, _SAMPLES_CHECKED_FOR_COPIES, seed, model.spec.sampling, training)
        samples = np.concatenate([sample_bytes(model, request, indices) for indices in request.batches()])
        return check_copies(samples, training.store.pixels, training.rows[training.distinct]).share
