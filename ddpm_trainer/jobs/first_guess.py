"""Fitting what a new model knows before its first step: a mixture, hidden classes, or a regression on inputs."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ddpm_trainer.config.inheritance import must_be_stretched
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.batch import Batch, Condition
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.images import to_pixels
from ddpm_trainer.data.dataset import Dataset
from ddpm_trainer.data.likeness.distance import Thumbnails
from ddpm_trainer.data.likeness.search import Index
from ddpm_trainer.diffusion.clusters import SMALLEST_CLUSTER
from ddpm_trainer.diffusion.mixture import Screen
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.copies import Originals
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.hidden_classes import NearestCentre
from ddpm_trainer.models.input_residual import InputResidual
from ddpm_trainer.models.mixture_residual import MixtureResidual

_LATENTS_AT_ONCE = 16
_IMAGES_PER_KIND, _LEAST_KINDS_READ = 32, 32
_REGRESSION_BATCHES = 32
_REGRESSION_BATCH_SIZE = 8


def prepare_first_guess(
    model: DiffusionModel, dataset: Dataset, originals: Originals, base: ModelSpec | None, distributed: Distributed
) -> None:
    """Fit what a new run's network is to correct, unless a base brings it."""
    mixture = model.spec.mixture
    if mixture and (base is None or must_be_stretched(base, model.spec.image.image_size)):
        began = time.perf_counter()
        _fit_mixture(model, dataset, originals, mixture.mixture_clusters)
        distributed.say(f"Mixture: {mixture.mixture_clusters} clusters, fitted in {time.perf_counter() - began:.1f} s")
    elif mixture:
        if mixture.mixture_first:
            distributed.warn(
                "The base's images will decide layout and colour. For other ones, give --no-mixture-first."
            )
        if not mixture.mixture_screened:
            distributed.warn(
                "The base's mixture may hold some of its images. `export` needs the base's run and data to check that."
            )
    elif isinstance(model.backbone, InputResidual) and base is None:
        _fit_regression(model, dataset)


def fit_hidden_classes(model: DiffusionModel, dataset: Dataset) -> None:
    """Cluster some of the independent images, if the model has hidden classes. It must be on its device."""
    if not isinstance(model.labeller, NearestCentre):
        return
    wanted, different = model.spec.conditioning.hidden_classes, len(dataset.training.independent)
    if wanted * SMALLEST_CLUSTER > different:
        raise TrainerError(
            f"--hidden-classes {wanted} needs {SMALLEST_CLUSTER} different images each, and there are {different}."
        )
    kinds = max(_LEAST_KINDS_READ, wanted, len(model.spec.conditioning.classes))
    places, stream = range(min(different, _IMAGES_PER_KIND * kinds)), dataset.stream
    blocks = [places[first : first + _IMAGES_PER_KIND] for first in places[::_IMAGES_PER_KIND]]
    read = partial(stream.read_unique, device=model.device)
    hidden = model.labeller.fit(map(read, blocks))
    if isinstance(model.backbone, MixtureResidual):
        model.backbone.fit_hidden_classes((model.codec.encode_batch(read(block)) for block in blocks), hidden)


def _fit_mixture(model: DiffusionModel, dataset: Dataset, originals: Originals, clusters: int) -> None:
    """Fit the model's mixture to one training image of each group."""
    assert isinstance(model.backbone, MixtureResidual)
    count, different = len(dataset.training), len(dataset.training.independent)
    most = count // SMALLEST_CLUSTER if different >= SMALLEST_CLUSTER else 0
    if clusters > most:
        raise TrainerError(
            f"--mixture-clusters {clusters} needs {SMALLEST_CLUSTER} images to a cluster, and there "
            f"are {count}, of which {different} are different. Give {most} at the very most."
        )
    model.backbone.fit(*_as_the_mixture_sees(model, dataset, originals))


def count_images_in_mixture(model: DiffusionModel, dataset: Dataset) -> int:
    """Return how many of the images that the model's mixture was fitted to can be seen in it."""
    assert isinstance(model.backbone, MixtureResidual)
    return model.backbone.count_images_held(*_as_the_mixture_sees(model, dataset, Originals(dataset.training)))


def _as_the_mixture_sees(
    model: DiffusionModel, dataset: Dataset, originals: Originals
) -> tuple[Callable[[range], Batch], int, Screen]:
    """Return a reader of the independent images as they are diffused, their number, and a test for copies of them."""
    count = len(dataset.training.independent)

    def read(places: range) -> Batch:
        batch = dataset.stream.read_unique(places)
        return batch._replace(images=model.codec.encode_batch(batch))

    if model.spec.autoencoder is None:
        shape, shown = (-1, *model.noise_shape), model.spec.image.shown_channels
        return (
            read,
            count,
            lambda images: torch.from_numpy(originals.are_copies(to_pixels(images.view(shape)[:, :shown] / 2 + 0.5))),
        )

    # Decoding every centre could take hours on a CPU, and latents have the edges of their picture.
    def thumbnails(latents: Tensor) -> Tensor:
        grey = to_pixels(latents.reshape(-1, *model.noise_shape).mean(1, keepdim=True).sigmoid())
        return Thumbnails(grey)[torch.arange(len(grey))]

    blocks = (read(range(first, min(count, first + _LATENTS_AT_ONCE))) for first in range(0, count, _LATENTS_AT_ONCE))
    index = Index(torch.cat([thumbnails(block.images) for block in blocks]))
    return read, count, lambda latents: index.neighbours(thumbnails(latents)).are_same[:, 0]


def _fit_regression(model: DiffusionModel, dataset: Dataset) -> None:
    """Fit the model's regression to some examples as training shows them. No seed of the run affects them."""
    assert isinstance(model.backbone, InputResidual)
    size = _REGRESSION_BATCH_SIZE

    def read(step: int) -> tuple[Tensor, Condition]:
        batch = dataset.stream.batch_at(0, step, range(size), size, torch.device("cpu"))
        condition = model.conditioner.encode(model.conditioner.from_batch(batch), torch.zeros(size, dtype=torch.bool))
        return model.codec.encode_batch(batch), condition

    model.backbone.fit(map(read, range(1, _REGRESSION_BATCHES + 1)))
