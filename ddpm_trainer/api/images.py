"""`Images`: the command line's data, for a user's program."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddpm_trainer.commands.real_images import RealImages
from ddpm_trainer.commands.training_data import read_dataset, refuse_other_images, with_images_of
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.config.defaults import LoopDefaults, default_batch_size
from ddpm_trainer.config.evaluation import resolve_scoring
from ddpm_trainer.config.keywords import image_options, request_of, with_location
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.run import JobSpec
from ddpm_trainer.core.batch import Batch, Stream
from ddpm_trainer.core.console import warn
from ddpm_trainer.data.cache import default_cache_dir
from ddpm_trainer.data.dataset import DataReader, Dataset
from ddpm_trainer.data.in_memory import write_arrays
from ddpm_trainer.data.manifest import Manifest
from ddpm_trainer.data.stream import FixedBatches
from ddpm_trainer.training.arguments import Arguments, OpenContext
from ddpm_trainer.training.run import RunContext

_MOST_VALIDATED = 256


class Images:
    """Images that are decoded once into the cache, and then shuffled and augmented as a function of the step.

    `source` is anything that --data takes, a tensor [n, channels, height, width], or a Dataset of images or of
    (image, label). `settings` are the data's flags with underscores, such as `image_size=64` and `flip=True`.
    """

    def __init__(self, source: Any = None, **settings: Any) -> None:
        options = image_options(settings)
        self._source = source
        self._cache_dir = options.section(ReadingOptions).cache_dir
        if isinstance(source, str | os.PathLike | None):
            options = with_location(options, source)
        else:
            written = write_arrays(source, Path(self._cache_dir or default_cache_dir()), _warn_once)
            options = with_location(options, written.folder, image_size=written.size, channels=written.channels)
        self._options = options
        self._dataset = read_dataset(options, DataReader(_warn_once))

    @property
    def shape(self) -> tuple[int, int, int]:
        """Channels, height and width."""
        return self._dataset.spec.image.shape

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes by their numbers, with `class_conditional=True`."""
        return self._dataset.spec.classes

    def __len__(self) -> int:
        """Return the number of images that train."""
        return len(self._dataset.training)

    def __repr__(self) -> str:
        return f"<{self._dataset.describe()}>"

    def _open_run(
        self, given: Arguments, keywords: Mapping[str, Any], open_context: OpenContext
    ) -> tuple[RunContext, Arguments]:
        """Return the context and the arguments for a user's own module on these images."""
        context, dataset = self._open_context(keywords, None, open_context)
        context.distributed.say(dataset.describe())
        batch_size = default_batch_size(
            len(dataset.training), dataset.spec.image.side, on_cpu=context.distributed.on_cpu
        )
        job = JobSpec(dataset.spec, None, resolve_scoring(context.options))
        context = replace(with_images_of(context, dataset), job=job, defaults=LoopDefaults(batch_size=batch_size))

        validation = given.validation
        if validation is None and dataset.held_out:
            validation = [_as_tensors(batch) for batch in FixedBatches(dataset.held_out, _MOST_VALIDATED)]
        watchers = [RealImages(dataset.training), *given.watchers]
        return context, replace(given, data=_TensorStream(dataset.stream), validation=validation, watchers=watchers)

    def _open_context(
        self, keywords: Mapping[str, Any], model: ModelSpec | None, open_context: OpenContext
    ) -> tuple[RunContext, Dataset]:
        """Return a launch's context, and these images in the order and the split that a resumed run has had."""
        context = open_context(request_of(keywords, self._dataset.spec, model, self._cache_dir))
        resume = context.start.resume
        if resume is None:
            return context, self._dataset
        options = self._options.with_values_of(resume.settings.layer, ["reader_version"])
        dataset = read_dataset(options, DataReader(warn=lambda _: None, manifest=Manifest(resume.images)))
        request = request_of(keywords, dataset.spec, model, self._cache_dir)
        context = replace(context, request=request, options=request.over(context.start.stored))
        resume.settings.refuse_given_changes(context.options.with_values_of(resume.settings.layer, ["fingerprint"]))
        refuse_other_images(context, dataset)
        return context, dataset


def _warn_once(message: str) -> None:
    """Warn on the first process only. The launch is not connected yet, since `Trainer` has its settings."""
    if os.environ.get("RANK", "0") == "0":
        warn(message)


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
