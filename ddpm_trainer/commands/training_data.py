"""The data of `ddpm-trainer train`: the images, and any inputs, latents or captions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from ddpm_trainer.commands.latents import with_latents
from ddpm_trainer.config.autoencoder import AutoencoderSpec
from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.config.defaults import DataFacts
from ddpm_trainer.config.inputs import InputOptions, check_inputs
from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.config.layers import Layers
from ddpm_trainer.config.text import TextOptions
from ddpm_trainer.data.cache import SizeRule
from ddpm_trainer.data.dataset import DataReader, Dataset
from ddpm_trainer.data.images.bucket_sizes import bucket_sizes
from ddpm_trainer.data.manifest import Manifest
from ddpm_trainer.data.sources.folders import REPEAT_COUNTS_NOTE
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.pretrained.autoencoders import FoundAutoencoder
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.pretrained.text_data import TextData, read_text_data
from ddpm_trainer.training.run import RunContext
from ddpm_trainer.weights.load import Base

_DEFAULT_SIDE_IN_LATENTS = 256
_MOST_CAPTIONS_CACHED_BY_DEFAULT = 10_000  # 6 GB for SDXL


def open_data(
    context: RunContext, base: Base | None, family: StableDiffusion | None, autoencoder: FoundAutoencoder | None
) -> tuple[Dataset, TextData | None, DataFacts]:
    """Return the data, how a text-to-image `family` sees it, and what the model's settings need to know of it."""
    options, distributed = context.options, context.distributed
    reading, text = options.section(ReadingOptions), options.section(TextOptions)
    if reading.data and Path(reading.data).resolve() == context.folder.path.resolve():
        raise TrainerError("The run folder cannot be the data folder. Choose another --out.")

    resume = context.start.resume
    manifest = Manifest(resume.images) if resume else Manifest(base.images if base else None, is_a_bases=True)
    reader = DataReader(distributed.warn, keep_cache=not options.section(LaunchOptions).dry_run, manifest=manifest)
    if family:
        image_size = reading.image_size or family.native_size
        family.check_size(image_size)
        buckets = bucket_sizes(image_size, family.size_multiple) if text.buckets else ()
        reader = replace(reader, buckets=buckets, warn=partial(_warn_unless_of_repeats, distributed.warn))
    dataset = read_dataset(options, reader, autoencoder, with_captions=bool(family) and text.instance_prompt is None)
    if len(set(distributed.gather(dataset.spec.fingerprint))) > 1:
        raise TrainerError("The machines of this launch see different images under --data.")
    refuse_other_images(context, dataset)
    distributed.say(dataset.describe(in_buckets=bool(reader.buckets)))

    latents = None
    if autoencoder:
        dataset, latents = with_latents(context, dataset, autoencoder)
    text_data = read_text_data(dataset, text, reading, reader) if family else None
    if text_data and text.cache_text and not context.start.resume and not options.is_given("cache_text"):
        text_data = _without_a_huge_cache(text_data, distributed.say)
    return dataset, text_data, facts_of(dataset, text_data.options if text_data else text, latents)


def refuse_other_images(context: RunContext, dataset: Dataset) -> None:
    """Raise, and name the files, if a resumed run was trained on other examples than these."""
    if resume := context.start.resume:
        resume.settings.refuse_other_images(dataset.spec.fingerprint, dataset.manifest.describe_changes())


def with_images_of(context: RunContext, dataset: Dataset) -> RunContext:
    """Return the context with what the run's checkpoints are to remember of its data."""
    return replace(context, images=dataset.manifest.entries, held_out=dataset.held_out_fingerprint)


def _warn_unless_of_repeats(warn: Callable[[str], None], message: str) -> None:
    """Leave out the reader's note on 10_name folders. `read_text_data` gives its own, if one is due."""
    if REPEAT_COUNTS_NOTE not in message:
        warn(message)


def _without_a_huge_cache(data: TextData, say: Callable[[str], None]) -> TextData:
    if (count := len(data.captions)) <= _MOST_CAPTIONS_CACHED_BY_DEFAULT:
        return data
    say(f"The embeddings of {count:,} captions would take gigabytes, so they are cached only with --cache-text.")
    return replace(data, options=data.options.model_copy(update={"cache_text": False}))


def read_dataset(
    options: Layers, reader: DataReader, autoencoder: FoundAutoencoder | None = None, *, with_captions: bool = False
) -> Dataset:
    """Return the data that the options name, in a form that suits any autoencoder."""
    reading, usage = options.section(ReadingOptions), options.section(UsageOptions)
    if autoencoder:
        reader = replace(reader, size_rule=SizeRule(_DEFAULT_SIDE_IN_LATENTS, autoencoder.stride))
        reading = reading.model_copy(update={"channels": autoencoder.network.config.in_channels})
    inputs = check_inputs(
        options.section(InputOptions),
        has_column=bool(reading.condition_column),
        has_val_data=bool(usage.val_data),
        in_latents=autoencoder is not None,
    )
    return reader.dataset(reading, usage, with_captions=with_captions, inputs=inputs)


def facts_of(dataset: Dataset, text: TextOptions, latents: AutoencoderSpec | None = None) -> DataFacts:
    """Return what a new model's defaults depend on."""
    return DataFacts(
        spec=dataset.spec,
        examples=len(dataset.training),
        distinct_examples=len(dataset.training.distinct),
        independent_examples=len(dataset.training.independent),
        text=text,
        autoencoder=latents,
    )
