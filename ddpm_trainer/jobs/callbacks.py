"""The callbacks of a job on our data, beside the loop's standard ones: real images, copies, scores and a guide."""

import json
import math
import time
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from PIL import Image

from ddpm_trainer.config.scores import EvaluateOptions
from ddpm_trainer.core.console import duration, say, warn
from ddpm_trainer.core.files import atomic_write
from ddpm_trainer.core.images import from_pixels, save_png, to_grid, with_row_names
from ddpm_trainer.data.dataset import Dataset
from ddpm_trainer.data.inspection import alignment, alignment_of
from ddpm_trainer.data.stream import Examples
from ddpm_trainer.evaluation.copies import Originals, measure_copying
from ddpm_trainer.evaluation.features import Extractor
from ddpm_trainer.evaluation.lineage import Lineage, bases_of
from ddpm_trainer.evaluation.scoring import Scorer, choose_reference, plan_scored_samples, sample_bytes
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.storage.standing import is_copying
from ddpm_trainer.training.callbacks.base import Callback, warning_of_failure
from ddpm_trainer.training.run import Run
from ddpm_trainer.weights.history import GUIDE_SHARE

_FIRST_SAMPLES = 32
_LEAST_VARIETY = 0.65  # of the data's. Healthy runs on cats keep 0.78 or more, and collapsed ones 0.56 or less.


class RealImages(Callback):
    """Writes both at the start of a launch, since the report, `info` and a model card have only the run folder."""

    def __init__(self, examples: Examples) -> None:
        self._examples = examples

    def on_start(self, run: Run, closing: ExitStack) -> None:
        with warning_of_failure("Noting the real images"):
            with atomic_write(run.folder.data_notes) as file:
                file.write(json.dumps({"images": len(self._examples)}).encode())
            if count := run.config.output.num_samples:
                save_png(real_grid(self._examples, count), run.folder.real_images)


def real_grid(examples: Examples, count: int) -> Image.Image:
    """Return up to `count` different examples, with a row for each class if they have classes, as the samples have."""
    rows = examples.rows[examples.distinct]
    class_ids = examples.class_ids(rows)
    shown = np.unique(class_ids)[:count]
    of_classes = [rows[class_ids == class_id] for class_id in shown]
    columns = None
    if len(of_classes) > 1:
        columns = math.ceil(count / len(of_classes))
        rows = np.concatenate([np.resize(of_class, columns) for of_class in of_classes])  # a rare class repeats
    else:
        rows = rows[:count]
    grid = to_grid(from_pixels(examples.store.pixels[rows]), columns)
    return with_row_names(grid, [examples.classes[class_id] for class_id in shown] if columns else [])


class SampleWatch(Callback):
    """Measures the share of copies at each milestone, from the EMA weights. Each fault gets one warning in a launch."""

    def __init__(self, model: DiffusionModel, dataset: Dataset, originals: Originals, cache_dir: str | None) -> None:
        self._model = model
        self._dataset = dataset
        self._originals = originals
        self._cache_dir = cache_dir
        self._share: float | None = None
        self._warns_of_copies = True
        self._warns_of_collapse = bool(model.spec.perceptual and model.spec.perceptual.critic_loss)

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


class KeepGuide(Callback):
    """Marks the milestone that outlives --keep, as a guide: the last in the run's first fifth, or else the first."""

    def before_milestone_save(self, run: Run) -> None:
        metadata = run.state.metadata
        if run.state.step <= GUIDE_SHARE * run.config.schedule.total_steps or not metadata.guide:
            metadata.guide = metadata.milestone


class MilestoneScores(Callback):
    """Scores samples from the EMA weights at each milestone. The model must be on its device already."""

    def __init__(self, count: int, features: str, model: DiffusionModel, dataset: Dataset, cache: Path) -> None:
        extractor = Extractor(features, model.device)
        reference, self._reference_name = choose_reference(dataset, count)
        self._model = model
        self._scorer = Scorer(extractor, reference, count, cache)
        seed = EvaluateOptions().seed  # so that `evaluate` gives the same scores
        self._request = plan_scored_samples(model, count, seed, model.spec.sampling, reference)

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
            scores = self._scorer.score(self._scorer.extractor.of(batches, self._request.count))
            return {name: value for name, value in scores.items() if value is not None}
        return {}
