"""The data of `ddpm-trainer train`: the images, any inputs and latents, and the stream to train on."""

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
from ddpm_trainer.core.batch import Stream
from ddpm_trainer.data.alignment import alignment
from ddpm_trainer.data.cache import SizeRule
from ddpm_trainer.data.dataset import DataReader, Dataset
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.pretrained.autoencoders import FoundAutoencoder
from ddpm_trainer.pretrained.dreambooth import prepare_text_data
from ddpm_trainer.training.run import RunContext
from ddpm_trainer.weights.load import Base

_DEFAULT_SIDE_IN_LATENTS = 256


def open_data(
    context: RunContext, base: Base | None, autoencoder: FoundAutoencoder | None
) -> tuple[Dataset, Stream, DataFacts]:
    """Return the data, the stream to train on, and what the model's settings need to know of them."""
    options, distributed = context.options, context.distributed
    reading, text = options.section(ReadingOptions), options.section(TextOptions)
    if reading.data and Path(reading.data).resolve() == context.folder.path.resolve():
        raise TrainerError("The run folder cannot be the data folder. Choose another --out.")

    reader = DataReader(distributed.warn, keep_cache=not options.section(LaunchOptions).dry_run)
    takes_prompts = base is not None and base.model.spec.conditioning.text is not None
    dataset = read_dataset(options, reader, autoencoder, with_captions=takes_prompts and text.instance_prompt is None)
    if len(set(distributed.gather(dataset.spec.fingerprint))) > 1:
        raise TrainerError("The machines of this launch see different images under --data.")
    distributed.say(dataset.describe())

    latents = None
    if autoencoder:
        dataset, latents = with_latents(context, dataset, autoencoder)
    stream: Stream = dataset.stream
    if takes_prompts:
        stream, text = prepare_text_data(dataset, text, reading, reader)
    return dataset, stream, facts_of(dataset, text, latents)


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
        text=text,
        measure_alignment=partial(alignment, dataset.stream),
        autoencoder=latents,
    )
