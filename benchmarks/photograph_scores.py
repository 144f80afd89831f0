"""How good samples are against a set's test photographs. docs/photographs.md says what each score means."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.data.dataset import DataReader
from ddpm_trainer.evaluation.copies import Originals
from ddpm_trainer.evaluation.features import BATCH, Extractor
from ddpm_trainer.evaluation.metrics import compare

SAMPLES = 300
"""A Frechet distance falls as the samples grow in number, so only scores of equally many can be compared."""

_DINOV2_SIDE = 112
_NEIGHBOURS = 5


def coverage(samples: Tensor, real: Tensor) -> float:
    """Return the share of real images with a sample among their 5 nearest neighbours (arXiv 2002.09797)."""
    radii = torch.cdist(real, real).kthvalue(_NEIGHBOURS + 1).values  # the nearest is the image itself
    return float((torch.cdist(real, samples).amin(1) < radii).double().mean())


def colourfulness(pixels: np.ndarray) -> float:
    """Return the mean spread between a pixel's highest and lowest channel."""
    return float(np.ptp(pixels, axis=-1).mean())


def score(samples: np.ndarray, data: Path, features: str, cache: Path, device: str = "cpu") -> dict[str, float | None]:
    """Return the scores of uint8 [n, height, width, channels] samples against all of a set's test images."""
    reading = ReadingOptions(data=str(data), image_size=samples.shape[1:3], channels=samples.shape[3])
    dataset = DataReader(print).dataset(reading, UsageOptions())
    store = dataset.training.store
    pixels, test_rows = store.pixels, np.flatnonzero(store.held_out)  # also those with a twin among the training images
    assert len(test_rows), "the set needs a test split"

    extractor = Extractor(features, torch.device(device), side=_DINOV2_SIDE)
    real = extractor.of_stored(pixels, test_rows, cache)
    drawn = extractor.of(np.array_split(samples, math.ceil(len(samples) / BATCH)), len(samples))
    return compare(drawn, real) | {
        "coverage": coverage(drawn, real),
        "copies": float(Originals(dataset.training).are_copies(samples).mean()),
        "colour": colourfulness(samples) / colourfulness(pixels[test_rows]) if samples.shape[3] > 1 else None,
    }
