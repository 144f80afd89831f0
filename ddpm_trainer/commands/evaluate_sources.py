"""What `evaluate` compares: samples, from a model or a folder, and the real images that go with them."""

import glob
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ddpm_trainer.commands.sample_table import NAME as TABLE_NAME
from ddpm_trainer.config.commands import GuideOptions, TrainingDataOptions, WeightOptions
from ddpm_trainer.config.data import OwnForm, ReadingOptions, UsageOptions
from ddpm_trainer.config.inputs import InputOptions
from ddpm_trainer.config.launch import DeviceOptions
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.config.scores import EvaluateOptions, FeatureOptions
from ddpm_trainer.config.section import FlatSettings
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.locations import is_hub_model
from ddpm_trainer.data.cache import default_cache_dir, with_pixel_art_settled
from ddpm_trainer.data.dataset import DataReader, Dataset
from ddpm_trainer.data.stream import Examples
from ddpm_trainer.errors import TrainerError, some_of
from ddpm_trainer.evaluation.copies import Originals
from ddpm_trainer.evaluation.features import Extractor
from ddpm_trainer.evaluation.fidelity import compare_with_truth
from ddpm_trainer.evaluation.lineage import (
    NoTrainingData,
    bases_of,
    data_of_run,
    has_captions,
    reading_of,
    training_data_of,
)
from ddpm_trainer.evaluation.pictures import Pictures
from ddpm_trainer.evaluation.protocols import departures
from ddpm_trainer.evaluation.scoring import Scorer, Scores, choose_reference, plan_scored_samples, scored_part
from ddpm_trainer.evaluation.search import Trials
from ddpm_trainer.pretrained.pipelines import PIPELINE_INDEX, ready_to_sample
from ddpm_trainer.storage.checkpoints import settings_of
from ddpm_trainer.storage.exports import EXPORT_NAME
from ddpm_trainer.storage.standing import weights_id
from ddpm_trainer.weights.load import LoadedModel

Result = dict[str, Any]
"""The content of scores.json, or a part of it."""

_OF_THE_FORM = ("image_size", "channels", "bands", "crops", "fit", "background", "resize_filter")


@dataclass(frozen=True)
class Real:
    """The real images, in each of their roles."""

    reference: Examples
    """What the samples should be like."""
    name: str
    originals: Examples | None = None
    """What the samples might be copies of, if that is known."""
    unseen: Examples | None = None
    """Images that are no copies of those, to show how near such images come."""
    split: Dataset | None = None
    """What a classifier can train on, and be tested on."""


@dataclass(frozen=True)
class Scored:
    """Samples that have been scored. Only the main process has the pictures and their features."""

    samples: Pictures
    names: list[str]
    features: Tensor
    scorer: Scorer
    real: Real
    scores: Scores
    description: Result
    """What was compared with what."""


def is_model(source: str) -> bool:
    path = Path(source)
    marks = ("metrics.jsonl", PIPELINE_INDEX, EXPORT_NAME, "model-*.pt")
    return path.suffix in (".pt", ".safetensors") or is_hub_model(source) or any(any(path.glob(mark)) for mark in marks)


class Sources:
    """Finds the samples and the real images that the flags ask for, and scores them."""

    def __init__(self, flags: Layer, distributed: Distributed) -> None:
        self._flags = flags
        self._options = flags.section(EvaluateOptions)
        self._data = flags.section(TrainingDataOptions)
        self._features = self._options.features_for(flags.section(FeatureOptions))
        self._distributed = distributed
        self._reader = DataReader(distributed.warn)
        self._quiet_reader = DataReader(lambda _: None)

    @cached_property
    def _extractor(self) -> Extractor:
        return Extractor(self._features, self._distributed.device, protocol=self._options.protocol)

    def of_images(self, source: str) -> Scored:
        """Score one set of images against another, or against the data of a run."""
        options, location = self._options, str(self._options.reference)
        if is_model(location):
            dataset = data_of_run(location, self._data, self._distributed.warn)
            images = self._read_samples(source, self._reader, _like_the_data(dataset.spec.reading))
            # One large picture has thousands of tiles.
            count = options.count_to_draw if dataset.spec.reading.crops else options.count_among(len(images))
            real = self._data_as_real(dataset, count)
        else:
            real = self._other_images_as_real(location, self._read_samples(source, self._quiet_reader, {}))
            images = self._read_samples(source, self._reader, _in_the_range(real.reference.store.own_form))
            count = options.count_among(len(images))
        samples, names = scored_part(images, count), images.store.names()
        scorer, description = self._scorer_for(real, samples.classes, len(samples))
        height, width = samples.pixels.shape[1:3]
        description |= {"source": source, "image_size": f"{height}x{width}"}
        features = self._distributed.on_main(lambda: self._extractor.of(samples.batches(), len(samples)))
        scores = self._distributed.on_main(lambda: scorer.score(features))
        return Scored(samples, [names[row] for row in samples.rows], features, scorer, real, scores, description)

    def _read_samples(self, source: str, reader: DataReader, form: FlatSettings) -> Examples:
        """Return the images of a source, at the size that the flags ask for unless the settings of `form` give one."""
        options, (location, suffix) = self._options, _only_the_samples(source)
        reading = ReadingOptions(cache_dir=self._data.cache_dir, array_layout="hwc" if suffix == "npy" else None)
        reading = reading.but(**{"image_size": options.image_size} | form)
        images = reader.examples(location, reading)
        if not options.protocol or reading.image_size:
            return images
        store = images.store
        own_size, *others = set(zip(store.heights.tolist(), store.widths.tolist(), strict=True))
        if others:
            raise TrainerError(
                f"--protocol scores images at their own size, and {source} has several. Give --image-size."
            )
        return self._quiet_reader.examples(location, reading.but(image_size=own_size))

    def _other_images_as_real(self, location: str, samples: Examples) -> Real:
        store, size = samples.store, samples.store.pixels.shape[1:3]
        alike = ReadingOptions(data=location, cache_dir=self._data.cache_dir, channels=store.channels)
        as_sprites = with_pixel_art_settled(alike) if not store.bands else alike
        # Samples of the size of those sprites' canvas were drawn on it.
        alike = as_sprites if as_sprites.image_size == size else alike.but(image_size=size, bands=store.bands or None)
        images = self._reader.examples(location, alike, with_twins=True)
        # Only the data's own split will do. The generator may have trained on any images that we held out ourselves.
        is_split = self._options.tests_usefulness and store.classes and _has_a_split(images)
        split = self._quiet_reader.dataset(alike, UsageOptions(held_out=0)) if is_split else None
        return Real(self._as_reference(images), location, originals=images, split=split)

    def _as_reference(self, images: Examples) -> Examples:
        """Return all the images of --reference, or under a protocol its training split, as papers take it."""
        if not (self._options.protocol and _has_a_split(images)):
            return images
        is_training = np.isin(np.arange(len(images.store)), images.rows) & (images.store.held_out == 0)
        with_captions, inputs, pairs = images.with_captions, images.inputs, images.pairs
        return Examples(
            images.store, is_training, images.classes, with_captions=with_captions, inputs=inputs, pairs=pairs
        )

    def _data_as_real(self, dataset: Dataset, count: int) -> Real:
        is_standard = self._options.protocol and not dataset.spec.inputs
        reference, name = choose_reference(replace(dataset, held_out=None) if is_standard else dataset, count)
        return Real(reference, name, dataset.training, dataset.held_out, dataset)

    def of_model(self, opened: LoadedModel) -> Scored:
        """Sample from a model and score that: once, or in a search."""
        flags, options, distributed = self._flags, self._options, self._distributed
        model, weights = ready_to_sample(opened.model, distributed.device), flags.section(WeightOptions)
        conditioning, sampling = model.spec.conditioning, model.spec.sampling_with(flags.section(SamplingOptions))
        precision = flags.section(DeviceOptions).precision(str(distributed.accelerator.mixed_precision))
        real = self._real_images_of(opened)
        request = plan_scored_samples(model, options.count_to_draw, options.seed, sampling, real.reference)
        scorer, description = self._scorer_for(real, list(conditioning.classes), request.count)

        request = replace(request, precision=precision)
        trials = Trials(opened, request, weights, flags.section(GuideOptions), scorer, distributed)
        chosen, of_search = trials.search() if options.search else (trials.as_asked(), {})

        description |= {"source": opened.location, "weights": weights.weights}
        if opened.checkpoint:
            description["step"] = step = opened.checkpoint["step"]
            description["weights_id"] = weights_id(step, opened.checkpoint["run"])
        description |= {"sampler": sampling.sampler, "sample_steps": sampling.sample_steps}
        description |= {"guidance": sampling.guidance, **chosen.choices, "seed": options.seed}
        description |= ({} if precision == "no" else {"mixed_precision": precision}) | of_search

        samples, scores = chosen.samples, chosen.scores
        if conditioning.inputs:
            scores = {
                **distributed.on_main(lambda: compare_with_truth(samples, real.reference, scorer.extractor)),
                **scores,
            }
        if real.originals:
            scores = {**scores, **distributed.on_main(lambda: self._copies_of_bases(model.spec, samples))}
        names = [str(index) for index in range(len(samples))]
        return Scored(samples, names, chosen.features, scorer, real, scores, description)

    def _real_images_of(self, opened: LoadedModel) -> Real:
        dataset, location, spec = self._training_data(opened), self._options.reference, opened.model.spec
        if dataset is None:
            return Real(self._read_reference(opened, str(location)), str(location))
        real = self._data_as_real(dataset, self._options.count_to_draw)
        if location:
            real = replace(real, reference=self._read_reference(opened, location), name=location)
        if not spec.conditioning.inputs:
            return real
        if real.reference is dataset.training:
            self._distributed.warn(
                "These outputs are of training inputs, and should be like their images. No copies are counted."
            )
            return Real(real.reference, real.name)
        return replace(real, split=None)  # the outputs are of the very images that a classifier would be tested on

    def _training_data(self, opened: LoadedModel) -> Dataset | None:
        """Return what the model was trained on. With a --reference, scores can do without it."""
        try:
            return training_data_of(opened, self._data, self._distributed.warn, keep_cache=True)
        except NoTrainingData as error:
            if self._data.data:
                raise
            if not self._options.reference:
                raise TrainerError(f"{error} To score against other real images, give --reference.") from error
            self._distributed.warn(f"The samples are not checked for copies. {error}")
            return None

    def _read_reference(self, opened: LoadedModel, location: str) -> Examples:
        """Return the images of --reference, read as the model's own were."""
        spec = opened.model.spec
        stored = settings_of(opened.checkpoint) if opened.checkpoint else spec.settings
        reading = reading_of(stored, self._data).but(**_in_the_range(spec.image.own_form))
        inputs = stored.section(InputOptions) if spec.conditioning.inputs else None
        if inputs and not inputs.condition and not reading.condition_column:
            raise TrainerError("--reference has no inputs for this model. Train with --val-data to score other pairs.")
        classes = spec.conditioning.classes if inputs else ()
        images = self._reader.examples(location, reading, classes, with_captions=has_captions(spec), inputs=inputs)
        return self._as_reference(images)

    def _copies_of_bases(self, spec: ModelSpec, samples: Pictures) -> Scores:
        """Return the share of a fine-tune's samples that copy an image of an earlier run, if there are such images."""
        bases = bases_of(spec, self._data.cache_dir)
        if not bases.is_whole:
            self._distributed.warn(f"{bases.caveat} {bases.lost or ''}".strip())
        found = [Originals(each.training).search(samples.pixels, samples.rows).are_copies for each in bases.datasets]
        return {"base_copies": float(np.any(found, axis=0).mean())} if found else {}

    def _scorer_for(self, real: Real, classes: list[str], count: int) -> tuple[Scorer, Result]:
        """Return a scorer of `count` samples of these classes, and a description of it."""
        options, cache = self._options, Path(self._data.cache_dir or default_cache_dir())
        if options.usefulness and (obstacle := obstacle_to_usefulness(real, classes)):
            raise TrainerError(f"--usefulness cannot be measured: {obstacle}")
        all_real = len(real.reference)
        scorer = Scorer(self._extractor, real.reference, options.real_count(count, all_real), cache)
        description: Result = {"features": self._extractor.name, "features_id": self._extractor.fingerprint}
        description |= {"reference": real.name, "reference_images": len(scorer.reference)}
        description["reference_id"] = scorer.reference_fingerprint
        if options.protocol:
            found = departures(options, self._features, count, len(scorer.reference), all_real)
            description |= {"protocol": options.protocol, "departures": found}
        return scorer, description


def obstacle_to_usefulness(real: Real, classes: list[str]) -> str | None:
    """Return why no classifier can be tried on samples of these classes, as a sentence, or None if one can."""
    if not classes:
        return "the samples have no classes."
    if not (real.split and real.split.held_out):
        return (
            "no real images are known to be held out. Score a run that has some, or for a folder of samples give "
            "--reference the run that drew them, or data with a train and a test split."
        )
    known = Pictures.first_of(real.split.training).classes
    if not set(classes) & set(known):
        return f"the samples are of {some_of(classes)}, and the real images of {some_of(known) or 'no class'}."
    if len(set(Pictures.first_of(real.split.held_out).classes) & set(known)) < 2:
        return "the held-out images are of fewer than two classes."
    return None


def _like_the_data(reading: ReadingOptions) -> FlatSettings:
    """Return the settings that bring other images to the form of a run's. For a model of crops, that is tiles."""
    return {key: getattr(reading, key) for key in _OF_THE_FORM} | _in_the_range(reading.own_form)


def _in_the_range(form: OwnForm | None) -> FlatSettings:
    """Return the black and white of the real images. By their own range, dull samples would be stretched to it."""
    return {"value_range": (form.black, form.white)} if form else {}


def _only_the_samples(source: str) -> tuple[str, str | None]:
    """Return the source, or if `sample` wrote it a pattern of its samples and their table, with the samples' suffix.

    That leaves out grids, masks and previews. A table may name the previews, so
    arrays and TIFF files go by their folders.
    """
    for suffix in ("npy", "tif", "*"):
        name = f"sample-{'[0-9]' * 6}.{suffix}"
        if found := [each for each in (name, f"*/{name}") if any(Path(source).glob(each))]:
            found += [TABLE_NAME] * (suffix == "*" and Path(source, TABLE_NAME).exists())
            return f"{glob.escape(source)}/" + (f"{{{','.join(found)}}}" if found[1:] else found[0]), suffix
    return source, None


def _has_a_split(images: Examples) -> bool:
    return len(np.unique(images.store.held_out[images.rows])) > 1
