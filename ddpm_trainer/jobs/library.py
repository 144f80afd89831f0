"""The jobs of the Python API: a user's module on their own data or on ours, and a user's network in `Diffusion`."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data import Dataset as TorchDataset

from ddpm_trainer.config import formulas
from ddpm_trainer.config.given import from_program
from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.recipe import with_library_recipe
from ddpm_trainer.config.schedule import ScheduleOptions
from ddpm_trainer.config.scores import MilestoneScoreOptions
from ddpm_trainer.config.section import FlatSettings, without
from ddpm_trainer.core.batch import Batch, Stream
from ddpm_trainer.data.dataset import DataReader, Dataset
from ddpm_trainer.data.manifest import Manifest
from ddpm_trainer.data.stream import FixedBatches
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.jobs.callbacks import RealImages
from ddpm_trainer.jobs.data import MOST_VALIDATED, read_dataset, refuse_other_images
from ddpm_trainer.jobs.diffusion import diffusion_job
from ddpm_trainer.jobs.settings import with_loss_network
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.training.preparation import Job
from ddpm_trainer.training.run import RunContext

_OF_A_MODULE = {"kind": "module"}
# `Images` reads before it knows of the run, and so without these.
_KEPT_ON_RESUME = (
    *("fingerprint", "classes", "detected", "splits_by_file", "use_images"),
    *(
        "pixel_art",
        "channels",
        "bits",
        "bands",
        "resize_filter",
        "condition_filter",
        "condition_bits",
        "condition_growth",
    ),
)


class Call(NamedTuple):
    """What a program has told `Trainer`, besides what to train."""

    out: Path
    settings: Layer
    accelerator: Accelerator | None


class ReadImages(NamedTuple):
    """The data of an `Images`, and the options that it was read with."""

    options: Layers
    dataset: Dataset


def own_data_job(call: Call, model: nn.Module, data: Any) -> Job:
    """Return the job of a user's module on their own loader, Dataset or tensor."""
    _refuse_scores(call)
    context = RunContext.open(call.out, from_program(call.settings), call.accelerator).with_found(_OF_A_MODULE)
    if isinstance(data, Tensor | TorchDataset) and not isinstance(data, IterableDataset):
        data = _shuffling_loader(data, context)
    return Job(context, model, data, Layer(_OF_A_MODULE))


def own_module_job(call: Call, model: nn.Module, images: ReadImages) -> Job:
    """Return the job of a user's module on our data."""
    _refuse_scores(call)
    context, dataset = _open(call, images, _OF_A_MODULE)
    held_out = FixedBatches(dataset.held_out, MOST_VALIDATED) if dataset.held_out else None
    return Job(
        context,
        model,
        _TensorStream(dataset.stream),
        Layer(dataset.spec.stored() | _OF_A_MODULE),
        validation=None if held_out is None else list(map(_as_tensors, held_out)),
        callbacks=[RealImages(dataset.training)],
        images=dataset.manifest.entries,
        held_out=dataset.held_out_fingerprint,
    )


def own_network_job(call: Call, model: DiffusionModel, images: ReadImages) -> Job:
    """Return the job that `ddpm-trainer train` would, had it built this model."""
    context, dataset = _open(call, images, without(model.spec.settings.flat, "mixture_screened", "own_form"))
    model.spec = with_loss_network(context, ModelSpec.of(context.options.merged))
    options = context.options.with_defaults(formulas.training_of(model.spec, context.options.merged))
    job = diffusion_job(replace(context, options=options), model, dataset, base=None)
    # The network's parameters fall to the group "model" by themselves, unless the user has put them in others.
    return replace(job, groups=without(job.groups, "model"))


def _open(call: Call, images: ReadImages, of_model: FlatSettings) -> tuple[RunContext, Dataset]:
    """Return a launch's context, and the images in the order and the split that a resumed run has had."""

    def request_for(dataset: Dataset) -> Layers:  # as if these settings had been in a config file
        settled = Layer(of_model | dataset.spec.stored()).with_values_of(images.options.merged, ["cache_dir"])
        return from_program(settled, call.settings)

    dataset = images.dataset
    context = RunContext.open(call.out, request_for(dataset), call.accelerator)
    if resume := context.start.resume:
        kept = [key for key in _KEPT_ON_RESUME if not images.options.is_given(key)]
        options = images.options.with_values_of(resume.settings.layer, kept)
        dataset = read_dataset(options, DataReader(warn=lambda _: None, manifest=Manifest(resume.images)))
        request = request_for(dataset)
        context = replace(context, request=request, options=request.over(context.start.stored))
        resume.settings.refuse_given_changes(context.options.with_values_of(resume.settings.layer, ["fingerprint"]))
        refuse_other_images(context, dataset)
    context.refuse_given_changes()
    context.distributed.say(dataset.describe())
    return replace(context, options=with_library_recipe(context.options, on_cpu=context.distributed.on_cpu)), dataset


def _refuse_scores(call: Call) -> None:
    if call.settings.section(MilestoneScoreOptions).score_samples:
        raise TrainerError("score_samples needs a Diffusion model.")


def _shuffling_loader(dataset: Any, context: RunContext) -> DataLoader[Any]:
    """Return a loader whose batches, over all processes and micro-batches, make up `batch_size`."""
    batch_size = context.options.section(ScheduleOptions).batch_size
    if batch_size is None:
        raise TrainerError("The data must yield batches. Give batch_size, or wrap the dataset in a DataLoader.")
    parts = context.distributed.size * context.options.section(LaunchOptions).accumulate
    if batch_size % parts:
        raise TrainerError(f"batch_size must be a multiple of processes x accumulate, which is {parts}.")
    if not len(dataset):
        raise TrainerError("The dataset is empty.")
    return DataLoader(dataset, batch_size // parts, shuffle=True)


def _as_tensors(batch: Batch) -> Any:
    """Return what a user's own module gets: images in 0..1, or a tuple of them and any labels and inputs."""
    images, condition = batch.images / 2 + 0.5, batch.condition
    others: list[Tensor] = [] if condition.class_ids is None else [condition.class_ids]
    if condition.input_images is not None:
        known = 1 if condition.input_known is None else condition.input_known
        others.append(known * (condition.input_images / 2 + 0.5))
    return (images, *others) if others else images


class _TensorStream:
    """A stream whose batches are plain tensors."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __len__(self) -> int:
        return len(self._stream)

    def batch_at(self, seed: int, step: int, positions: range, batch_size: int, device: torch.device) -> Any:
        return _as_tensors(self._stream.batch_at(seed, step, positions, batch_size, device))
