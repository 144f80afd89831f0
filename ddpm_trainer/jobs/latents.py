"""Encoding a run's images once, into columns of their store."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.config.fine_tuning import AutoencoderOptions
from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.config.schedule import ScheduleOptions
from ddpm_trainer.core.console import duration
from ddpm_trainer.core.images import from_bytes
from ddpm_trainer.data.columns import Column
from ddpm_trainer.data.dataset import Dataset
from ddpm_trainer.data.store import Store
from ddpm_trainer.data.stream import Examples
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.jobs.settings import refuse_early
from ddpm_trainer.models.codecs import images_at_once, raw_latents
from ddpm_trainer.pretrained.autoencoders import FoundAutoencoder, open_autoencoder
from ddpm_trainer.training.run import RunContext

_IMAGES_FOR_STATISTICS = 2000
_LEAST_STD = 1e-4  # a channel may be constant
_LONG_SHARE_OF_BUDGET = 0.5
_LONG_MINUTES = 10  # for a run whose length is not in minutes


def find_autoencoder(context: RunContext) -> FoundAutoencoder | None:
    """Return the autoencoder of --vae, after refusing any setting that cannot go with one."""
    options = context.options.section(AutoencoderOptions)
    if options.vae is None:
        return None
    found = open_autoencoder(options.vae, options.vae_revision, options.vae_fingerprint)
    refuse_early(context.with_found({"latent_stride": found.stride}))
    reading, channels = context.options.section(ReadingOptions), found.network.config.in_channels
    if reading.channels not in (None, channels):
        raise TrainerError(
            f"The autoencoder takes images of {channels} channels, and --channels is {reading.channels}."
        )
    if any(side % found.stride for side in reading.image_size or ()):
        raise TrainerError(f"This autoencoder needs an --image-size that is a multiple of {found.stride}.")
    return found


def with_latents(context: RunContext, dataset: Dataset, found: FoundAutoencoder) -> tuple[RunContext, Dataset]:
    """Return the data with its latents, and the context with their form. A stored run's or a base's holds."""

    def shape_of(height: int, width: int) -> tuple[int, ...]:
        return found.network.config.latent_channels, height // found.stride, width // found.stride

    encoder = Encoder(context, found.options.vae_fingerprint, shape_of, partial(raw_latents, found.network))
    held_out = [dataset.held_out] if dataset.held_out else []
    training, *held_out = encoder.encode_all([dataset.training], held_out, flip=dataset.spec.usage.flip)
    dataset = replace(dataset, training=training, held_out=next(iter(held_out), None))
    stored = context.options.section(AutoencoderOptions)
    mean, std = stored.latent_mean, stored.latent_std
    if not (mean and std):
        mean, std = _statistics(dataset.training)
    form = {"latent_stride": found.stride, "latent_mean": list(mean), "latent_std": list(std)}
    return context.with_found(found.options.given() | form), dataset


def _statistics(examples: Examples) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and the standard deviation of each channel. The first examples are a fair draw."""
    latents = examples.precomputed[0][examples.rows[:_IMAGES_FOR_STATISTICS]]
    by_channel = rearrange(latents, "n c h w -> c (n h w)").astype(np.float64)
    mean, std = by_channel.mean(axis=1), by_channel.std(axis=1)
    return tuple(mean.tolist()), tuple(std.clip(min=_LEAST_STD).tolist())


@dataclass(frozen=True)
class Encoder:
    """Puts a frozen network's result for each image, and for --flip for its mirror image too, into the store."""

    context: RunContext
    fingerprint: str
    """Of all that `encode` depends on."""
    shape_of: Callable[[int, int], tuple[int, ...]]
    """Gives the shape of the result for an image of some height and width."""
    encode: Callable[[Tensor], Tensor]
    """Takes images in -1..1, on the run's device."""

    def encode_all(self, training: Sequence[Examples], held_out: Sequence[Examples], *, flip: bool) -> list[Examples]:
        """Return all of these in their order, with their columns, after computing what the cache lacks."""
        mirrorings = (False, True) if flip else (False,)
        views = [[self._view(each.store, mirrored=mirrored) for mirrored in mirrorings] for each in training]
        views += [[self._view(each.store, mirrored=False)] for each in held_out]
        distinct = {view.name: view for view in chain(*views)}  # held-out images are often in the training set's store
        self._announce(list(distinct.values()))
        arrays = {name: self._open(view) for name, view in distinct.items()}
        pairs = zip([*training, *held_out], views, strict=True)
        return [examples.with_precomputed([arrays[view.name] for view in own]) for examples, own in pairs]

    def _view(self, store: Store, *, mirrored: bool) -> "_View":
        height, width = store.pixels.shape[1:3]
        name = f"{self.fingerprint}-{height}x{width}{'-mirrored' if mirrored else ''}"

        @torch.no_grad()
        def compute(rows: range) -> np.ndarray:
            pixels = torch.tensor(store.pixels[rows.start : rows.stop], device=self.context.distributed.device)
            images = from_bytes(rearrange(pixels, "n h w c -> n c h w")).contiguous()
            return self.encode(images.flip(3) if mirrored else images).cpu().numpy()

        column = Column(store.folder, name, (len(store), *self.shape_of(height, width)), images_at_once(height, width))
        return _View(store.folder / name, column, compute)

    def _open(self, view: "_View") -> np.ndarray:
        if self.context.options.section(LaunchOptions).dry_run and view.column.rows_missing():
            return np.broadcast_to(view.compute(range(1)), view.column.shape)  # one image stands in for all
        return view.column.open(view.compute, "encoding")

    def _announce(self, views: list["_View"]) -> None:
        """Say how long the encoding will take, from timing one image, and warn if that is long."""
        distributed = self.context.distributed
        missing = sum(view.column.rows_missing() for view in views)
        if not missing or not distributed.is_main:
            return
        views[0].compute(range(1))  # the first call also sets the kernels up
        began = time.perf_counter()
        views[0].compute(range(1))
        seconds = missing * (time.perf_counter() - began)
        distributed.say(f"Latents: encoding {missing:,} images once, in about {duration(seconds)}")

        minutes = self.context.options.section(ScheduleOptions).minutes
        if seconds > 60 * (_LONG_SHARE_OF_BUDGET * minutes if minutes else _LONG_MINUTES):
            beside = f", on top of the {minutes:g} min of training" if minutes else ""
            distributed.warn(
                f"Encoding takes about {duration(seconds)}{beside}. It is cached, and a stop loses none of it. "
                "A smaller --image-size, a smaller autoencoder or a GPU is quicker."
            )


@dataclass(frozen=True)
class _View:
    """One column, and how to compute its rows."""

    name: Path
    column: Column
    compute: Callable[[range], np.ndarray]
