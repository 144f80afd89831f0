"""Scoring samples against real images."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.config.scores import FEWEST_IMAGES
from ddpm_trainer.core.images import to_pixels
from ddpm_trainer.core.text import hash_of_bytes
from ddpm_trainer.data.dataset import Dataset
from ddpm_trainer.data.stream import Examples, FixedBatches
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.features import Extractor
from ddpm_trainer.evaluation.metrics import compare
from ddpm_trainer.evaluation.pictures import Pictures
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.sampling import SampleRequest, plan_samples, sample_batch

Scores = dict[str, float | None]


class Scorer:
    """Compares samples with some real images, whose features it computes once. Images are uint8 [n, H, W, C]."""

    def __init__(self, extractor: Extractor, reference: Examples, count: int, cache: Path) -> None:
        self.extractor = extractor
        self.reference = scored_part(reference, count)
        self.cache = cache

    @cached_property
    def _reference_features(self) -> Tensor:
        return self.features_of_real(self.reference)

    @property
    def reference_fingerprint(self) -> str:
        """A hash of the real images as they are scored."""
        return hash_of_bytes((images.tobytes() for images in self.reference.batches()), digits=12)

    def features_of_real(self, pictures: Pictures) -> Tensor:
        return self.extractor.of_stored(pictures.pixels, pictures.rows, self.cache)

    def score(self, features: Tensor) -> Scores:
        return compare(features, self._reference_features, self.extractor.device)

    def score_class(self, name: str, samples: Pictures, features: Tensor) -> Scores:
        """Score the samples of one class against its real images. With too few of either, only count them."""
        ours = features[torch.from_numpy(samples.labels == name)]
        theirs = self._reference_features[torch.from_numpy(self.reference.labels == name)]
        are_enough = min(len(ours), len(theirs)) >= FEWEST_IMAGES
        return {"samples": len(ours), "reference_images": len(theirs)} | (compare(ours, theirs) if are_enough else {})


def choose_reference(dataset: Dataset, count: int) -> tuple[Examples, str]:
    """Return the real images to score `count` samples against, and what to call them.

    They are the held-out ones only if there are enough, since scores from a small reference are dominated by its size.
    An image-to-image model is compared pair by pair, for which a few are enough.
    """
    enough = FEWEST_IMAGES if dataset.spec.inputs else min(count, len(dataset.training))
    if dataset.held_out and len(dataset.held_out) >= enough:
        return dataset.held_out, "held-out images"
    return dataset.training, "training images"


def scored_part(examples: Examples, count: int) -> Pictures:
    """Return a fair draw of up to `count` examples, which must be enough to score."""
    if len(examples) < FEWEST_IMAGES:
        raise TrainerError(f"Scores need at least {FEWEST_IMAGES} images on each side, and one has {len(examples)}.")
    return Pictures.first_of(examples, count)


def plan_scored_samples(
    model: DiffusionModel, count: int, seed: int, sampling: SamplingOptions, reference: Examples
) -> SampleRequest:
    """Return a request for samples to compare with the reference: of each class, or of its captions or inputs."""
    if model.spec.conditioning.inputs:
        count = min(count, len(reference))
    return plan_samples(model, count, seed, sampling, ConditionRequest(), FixedBatches(reference, count))


def sample_bytes(model: DiffusionModel, request: SampleRequest, indices: range) -> np.ndarray:
    """Return one batch rounded as in a file, so that a run and a folder of its samples score alike."""
    return to_pixels(sample_batch(model, request, indices)[-1])
