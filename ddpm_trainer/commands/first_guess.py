"""Fitting what a new model knows before its first step: a mixture of the images, or a regression on their inputs."""

import time

import torch
from torch import Tensor

from ddpm_trainer.core.batch import Batch, Condition
from ddpm_trainer.data.dataset import Dataset
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.input_residual import InputResidual
from ddpm_trainer.models.mixture_residual import MixtureResidual

_REGRESSION_BATCHES = 32
_REGRESSION_BATCH_SIZE = 8


def fit_mixture(model: DiffusionModel, dataset: Dataset) -> float:
    """Fit the model's mixture to the different training images, and return the seconds that this took."""
    assert isinstance(model.backbone, MixtureResidual)

    def read(places: range) -> Batch:
        batch = dataset.stream.read_unique(places)
        return batch._replace(images=model.codec.encode_batch(batch))

    began = time.perf_counter()
    model.backbone.fit(read, len(dataset.training.distinct))
    return time.perf_counter() - began


def fit_regression(model: DiffusionModel, dataset: Dataset) -> None:
    """Fit the model's regression to some examples as training shows them. No seed of the run affects them."""
    assert isinstance(model.backbone, InputResidual)
    size = _REGRESSION_BATCH_SIZE

    def read(step: int) -> tuple[Tensor, Condition]:
        batch = dataset.stream.batch_at(0, step, range(size), size, torch.device("cpu"))
        condition = model.conditioner.encode(model.conditioner.from_batch(batch), torch.zeros(size, dtype=torch.bool))
        return model.codec.encode_batch(batch), condition

    model.backbone.fit(map(read, range(1, _REGRESSION_BATCHES + 1)))
