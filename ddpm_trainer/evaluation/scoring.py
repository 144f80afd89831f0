"""Scoring a model against real images, on request or at each milestone."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from einops import rearrange

from ddpm_trainer.config.evaluation import FEWEST_IMAGES
from ddpm_trainer.core.console import duration
from ddpm_trainer.data.dataset import Dataset
from ddpm_trainer.data.stream import Examples
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.features import Extractor
from ddpm_trainer.evaluation.metrics import compare
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.sampling import SampleRequest, plan_samples, sample_batch


def choose_reference(dataset: Dataset, count: int) -> tuple[Examples, str]:
    """Held-out images if there are enough: scores from a small reference are dominated by its size."""
    if dataset.held_out and len(dataset.held_out) >= min(count, len(dataset.stream)):
        return dataset.held_out, "held-out images"
    return dataset.stream.examples, "training images"


def some_rows(examples: Examples, count: int) -> np.ndarray:
    """They are ordered by a hash, so the first ones are a fair draw."""
    if len(examples) < FEWEST_IMAGES:
        raise TrainerError(f"Scores need at least {FEWEST_IMAGES} images on each side, and one has {len(examples)}.")
    return examples.rows[:count]


def prompts_for(model: DiffusionModel, examples: Examples, count: int) -> Sequence[str]:
    if not model.takes_prompts:
        return ()
    return [
        caption or model.settings.get("instance_prompt", "") for caption in examples.captions(examples.rows[:count])
    ]


def sample_bytes(model: DiffusionModel, drawing: SampleRequest, indices: range) -> np.ndarray:
    """Rounded as in a file, so that a run and a folder of its samples score alike."""
    images = (255 * sample_batch(model, drawing, indices)[-1]).round().to(torch.uint8)
    return rearrange(images, "n c h w -> n h w c").numpy()


class MilestoneScorer:
    def __init__(self, model: DiffusionModel, dataset: Dataset, count: int, extractor: Extractor, cache: Path) -> None:
        self._model, self._extractor, self._cache = model, extractor, cache
        self._reference, self._reference_name = choose_reference(dataset, count)
        self._rows = some_rows(self._reference, count)
        self._drawing = plan_samples(model, count, 0, prompts=prompts_for(model, self._reference, count))

    def __call__(self) -> dict[str, float]:
        reference = self._extractor.of_stored(self._reference.store.pixels, self._rows, self._cache)
        batches = (sample_bytes(self._model, self._drawing, indices) for indices in self._drawing.groups())
        samples = self._extractor.of(batches, self._drawing.count)
        return {name: value for name, value in compare(samples, reference).items() if value is not None}

    def describe(self) -> str:
        """With an estimate, from timing one group of samples."""
        groups, began = self._drawing.groups(), time.perf_counter()
        self._extractor.of_batch(sample_bytes(self._model, self._drawing, groups[0]))
        return (
            f"Scores: {self._drawing.count} samples against {self._reference_name} by {self._extractor.name}, "
            f"about {duration(len(groups) * (time.perf_counter() - began))} a milestone"
        )
