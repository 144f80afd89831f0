"""The callbacks that `ddpm-trainer train` adds to the standard ones, since they know of diffusion."""

import time
from pathlib import Path

from ddpm_trainer.config.commands import EvaluateOptions
from ddpm_trainer.config.evaluation import ScoringSpec
from ddpm_trainer.core.console import duration, say
from ddpm_trainer.data.dataset import Dataset
from ddpm_trainer.evaluation.features import Extractor
from ddpm_trainer.evaluation.scoring import Scorer, choose_reference, plan_scored_samples, sample_bytes
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.training.callbacks.base import Callback, warning_of_failure
from ddpm_trainer.training.run import Run
from ddpm_trainer.weights.autoguidance import GUIDE_SHARE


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
