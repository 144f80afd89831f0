"""How close each output of an image-to-image model is to its truth. Images are uint8 [n, height, width, channels]."""

from collections import defaultdict
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ddpm_trainer.config.inputs import WHITE
from ddpm_trainer.core.batch import Batch
from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.core.images import as_channels, to_bytes
from ddpm_trainer.data.stream import Examples, FixedBatches
from ddpm_trainer.evaluation.features import BATCH, Extractor
from ddpm_trainer.evaluation.pictures import Pictures

_LEAST_SQUARED_ERROR = 1 / 12  # that of rounding to 8 bits, which keeps a perfect image's PSNR finite

# From Wang et al., 2004, "Image quality assessment: from error visibility to structural similarity".
_WINDOW_SIDE = 11
_WINDOW_STD = 1.5
_C1, _C2 = (0.01 * WHITE) ** 2, (0.03 * WHITE) ** 2


def compare_with_truth(outputs: Pictures, examples: Examples, extractor: Extractor) -> dict[str, float]:
    """Return the scores of the outputs of the first examples, each beside that of the input taken for the output."""
    count = len(outputs)
    scores: dict[str, list[float]] = defaultdict(list)
    truths = Pictures.first_of(examples, count)
    with ProgressBar("comparing", count, "image") as bar:
        for first, batch in zip(range(0, count, BATCH), FixedBatches(examples, count, BATCH), strict=True):
            places = slice(first, first + BATCH)
            truth = truths[places]
            true_features = extractor.of_batch(truth)
            for prefix, images in (("", outputs[places]), ("baseline_", _without_a_model(batch, truth.shape[3]))):
                scores[f"{prefix}psnr"] += psnr(images, truth).tolist()
                scores[f"{prefix}ssim"] += ssim(images, truth).tolist()
                scores[f"{prefix}distance"] += (extractor.of_batch(images) - true_features).norm(dim=1).tolist()
            bar.advance(len(truth))
    return {name: fmean(values) for name, values in scores.items()}


def _without_a_model(batch: Batch, channels: int) -> np.ndarray:
    """Return the inputs as images: enlarged by bicubic, or grey, or with their mean colour in the holes."""
    inputs, known = batch.condition.input_images, batch.condition.input_known
    assert inputs is not None
    if known is not None:
        mean = (inputs * known).sum((2, 3), keepdim=True) / known.sum((2, 3), keepdim=True).clamp(min=1)
        inputs = torch.lerp(mean, inputs, known)
    return rearrange(to_bytes(as_channels(inputs, channels)), "n c h w -> n h w c").numpy()


def _planes(images: np.ndarray) -> Tensor:
    return rearrange(torch.tensor(images, dtype=torch.float64), "n h w c -> (n c) 1 h w")


def psnr(images: np.ndarray, truth: np.ndarray) -> Tensor:
    """Return each image's peak signal-to-noise ratio over all its channels, in decibels."""
    squared_errors = (_planes(images) - _planes(truth)).square().reshape(len(images), -1).mean(1)
    return 10 * (WHITE**2 / squared_errors.clamp(min=_LEAST_SQUARED_ERROR)).log10()


def ssim(images: np.ndarray, truth: np.ndarray) -> Tensor:
    """Return each image's structural similarity, as a mean over its channels and over the windows that fit in it."""
    x, y = _planes(images), _planes(truth)
    side = min(_WINDOW_SIDE, *x.shape[2:])
    window = (-((torch.arange(side).double() - (side - 1) / 2) ** 2) / (2 * _WINDOW_STD**2)).softmax(0)

    def local_mean(planes: Tensor) -> Tensor:
        return F.conv2d(F.conv2d(planes, window.view(1, 1, -1, 1)), window.view(1, 1, 1, -1))

    mean_x, mean_y = local_mean(x), local_mean(y)
    variances = local_mean(x**2 + y**2) - mean_x**2 - mean_y**2
    covariance = local_mean(x * y) - mean_x * mean_y
    luminance = (2 * mean_x * mean_y + _C1) / (mean_x**2 + mean_y**2 + _C1)
    structure = (2 * covariance + _C2) / (variances + _C2)
    return (luminance * structure).reshape(len(images), -1).mean(1)
