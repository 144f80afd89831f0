"""Reading the images of a job, and any inputs."""

from dataclasses import replace
from pathlib import Path

from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.config.fine_tuning import FineTuningOptions
from ddpm_trainer.config.inputs import InputOptions, check_inputs
from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.config.layers import Layers
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.data.cache import SizeRule, with_pixel_art_settled
from ddpm_trainer.data.dataset import DataReader, Dataset
from ddpm_trainer.data.manifest import Manifest
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.pretrained.autoencoders import FoundAutoencoder
from ddpm_trainer.training.run import RunContext
from ddpm_trainer.weights.load import Base

_DEFAULT_SIDE_IN_LATENTS = 256
MOST_VALIDATED = 256
"""Of the held-out images."""


def open_data(
    context: RunContext, reader: DataReader, autoencoder: FoundAutoencoder | None = None, *, with_captions: bool = False
) -> tuple[RunContext, Dataset]:
    """Return the data of a command, and the context with what was found in it."""
    options, distributed = context.options, context.distributed
    reading = options.section(ReadingOptions)
    if reading.data and Path(reading.data).resolve() == context.folder.path.resolve():
        raise TrainerError("The run folder cannot be the data folder. Choose another --out.")
    dataset = read_dataset(options, reader, autoencoder, with_captions=with_captions)
    if len(set(distributed.gather(dataset.spec.usage.fingerprint))) > 1:
        raise TrainerError("The machines of this launch see different images under --data.")
    refuse_other_images(context, dataset)
    distributed.say(dataset.describe(in_buckets=bool(reader.buckets)))
    is_from_nothing = not (context.start.resume or options.section(FineTuningOptions).from_)
    if is_from_nothing and (advice := dataset.advice_on_crops()):
        distributed.warn(advice)
    return context.with_found(dataset.spec.stored()), dataset


def reader_for(context: RunContext, base: Base | None) -> DataReader:
    """Return a reader that knows the images of a resumed run, or else those of a base."""
    resume, is_dry_run = context.start.resume, context.options.section(LaunchOptions).dry_run
    manifest = Manifest(resume.images) if resume else Manifest(base.images if base else None, is_a_bases=True)
    return DataReader(context.distributed.warn, keep_cache=not is_dry_run, manifest=manifest)


def refuse_other_images(context: RunContext, dataset: Dataset) -> None:
    """Raise, and name the files, if a resumed run was trained on other examples than these."""
    if resume := context.start.resume:
        resume.settings.refuse_other_images(dataset.spec.usage.fingerprint, dataset.manifest.describe_changes())


def read_dataset(
    options: Layers, reader: DataReader, autoencoder: FoundAutoencoder | None = None, *, with_captions: bool = False
) -> Dataset:
    """Return the data that the options name, in a form that suits any autoencoder."""
    reading, usage = options.section(ReadingOptions), options.section(UsageOptions)
    if (reading.data or "").lower().endswith(".toml"):
        raise TrainerError("A dataset.toml is for fine-tuning a text-to-image model. Give --data the images' folder.")
    if autoencoder:
        reader = replace(reader, size_rule=SizeRule(_DEFAULT_SIDE_IN_LATENTS, autoencoder.stride))
        reading = reading.but(channels=autoencoder.network.config.in_channels)
    if autoencoder or ModelSpec(options.merged).is_pipeline:  # these were trained on ordinary pictures
        if reading.with_masks or reading.bands or reading.bits == 16:
            raise TrainerError("--with-masks, --bands and --bits 16 cannot go with --vae or with a diffusers model.")
        reading = reading.but(bits=8, bands=False)
    has_column, has_val_data = bool(reading.condition_column), bool(usage.val_data)
    inputs = check_inputs(options.section(InputOptions), has_column=has_column, has_val_data=has_val_data)
    reading = reading.with_crops_settled(inputs, in_latents=autoencoder is not None)
    # Pixel art is a matter for new images in pixels, from one of our own networks.
    if not (inputs or autoencoder or reading.crops or usage.fingerprint or ModelSpec(options.merged).is_pipeline):
        reading = with_pixel_art_settled(reading, keep=reader.keep_cache)
    return reader.dataset(reading, usage, with_captions=with_captions, inputs=inputs)
