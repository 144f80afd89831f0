"""Reading a run's images again, to look for copies of them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import numpy as np

from ddpm_trainer.config.commands import TrainingDataOptions
from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.config.fine_tuning import FineTuningOptions
from ddpm_trainer.config.inputs import InputOptions
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.locations import is_bare_name
from ddpm_trainer.data.dataset import DataReader, Dataset
from ddpm_trainer.data.manifest import Manifest
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.copies import Originals
from ddpm_trainer.storage.checkpoints import Checkpoint, is_foreign, settings_of
from ddpm_trainer.storage.layout import RunFolder
from ddpm_trainer.storage.resume import with_latest_places
from ddpm_trainer.storage.run_folder import open_checkpoint, open_for_use
from ddpm_trainer.weights.load import LoadedModel

Warn = Callable[[str], None]


class NoTrainingData(TrainerError):
    """The images that a model was trained on cannot be had."""


def reading_of(stored: Layer, options: TrainingDataOptions) -> ReadingOptions:
    """Return how a stored model has read its images, and where they are now."""
    reading = stored.section(ReadingOptions)
    return reading.but(data=options.data or reading.data, cache_dir=options.cache_dir)


def has_captions(spec: ModelSpec) -> bool:
    return spec.conditioning.text is not None and spec.conditioning.text.instance_prompt is None


def training_data_of(opened: LoadedModel, options: TrainingDataOptions, warn: Warn, *, keep_cache: bool) -> Dataset:
    """Return the data that a model was trained on. An export records none, so it takes all of --data on trust."""
    spec = opened.model.spec
    if opened.checkpoint:
        return _data_of(opened.checkpoint, Path(opened.location), spec, options, warn, keep_cache=keep_cache)
    if options.data is None or spec.conditioning.inputs:
        raise NoTrainingData(f"{opened.location} does not say what it was trained on. Name those images with --data.")
    usage = UsageOptions(held_out=0, fingerprint="")  # a reader that is asked for a fingerprint decodes every file
    return DataReader(warn, keep_cache=keep_cache).dataset(reading_of(spec.settings, options), usage)


def data_of_run(source: str, options: TrainingDataOptions, warn: Warn) -> Dataset:
    """Return the data of a run or of a checkpoint, without building its model."""
    path, checkpoint = open_for_use(Path(source))
    settings = settings_of(checkpoint)
    if not settings.section(UsageOptions).fingerprint:
        raise NoTrainingData(f"{path} was trained on its program's own data. Name the images themselves.")
    return _data_of(checkpoint, path, ModelSpec(settings), options, warn, keep_cache=True)


def _data_of(
    checkpoint: Checkpoint, path: Path, spec: ModelSpec, options: TrainingDataOptions, warn: Warn, *, keep_cache: bool
) -> Dataset:
    stored = with_latest_places(settings_of(checkpoint), RunFolder(path.parent).config)
    reading, usage = reading_of(stored, options), stored.section(UsageOptions)
    inputs = stored.section(InputOptions) if spec.conditioning.inputs else None
    reader = DataReader(warn, keep_cache=keep_cache, manifest=Manifest(checkpoint["images"]))
    try:
        dataset = reader.dataset(reading, usage, with_captions=has_captions(spec), inputs=inputs)
    except TrainerError as error:
        raise NoTrainingData(f"{error} If the training images have moved, give --data.") from error
    if dataset.spec.usage.fingerprint != usage.fingerprint:
        changes = reader.manifest.describe_changes() or "images were added, removed or altered"
        raise NoTrainingData(
            f"{reading.data or 'The bundled data'} is no longer what {path} was trained on ({changes})."
        )
    return dataset


@dataclass(frozen=True)
class Bases:
    """The images of the runs that a model was fine-tuned from, the latest run first."""

    datasets: list[Dataset]
    is_whole: bool
    """False if some base's images cannot be had."""
    lost: str | None = None
    """Why not, if that base is a run. Any other has been published, and the images of a run may well be private."""

    @property
    def caveat(self) -> str:
        """A sentence to put after a count of copies, with a space before it, or "" if every base was searched."""
        return "" if self.is_whole else " The images of the model's base were not searched."

    def other_than(self, own: Dataset) -> list[Originals]:
        different = {dataset.spec.usage.fingerprint: dataset for dataset in self.datasets}
        return [Originals(dataset.training) for key, dataset in different.items() if key != own.spec.usage.fingerprint]


class Lineage:
    """All the images that a model may have learnt: its run's, and those of the runs that it was fine-tuned from."""

    def __init__(self, dataset: Dataset, originals: Originals, bases: Bases) -> None:
        self.dataset = dataset
        self.bases = bases
        self._originals = [originals, *bases.other_than(dataset)]

    @property
    def source_of_mixture(self) -> Dataset | None:
        """The data that any mixture was fitted to, if it is among these. A fine-tune fits one only at a new size."""
        datasets, size = [self.dataset, *self.bases.datasets], self.dataset.spec.reading.image_size
        alike = list(takewhile(lambda dataset: dataset.spec.reading.image_size == size, datasets))
        return alike[-1] if self.bases.is_whole or len(alike) < len(datasets) else None

    def are_copies(self, samples: np.ndarray) -> np.ndarray:
        return np.any([originals.are_copies(samples) for originals in self._originals], axis=0)


def lineage_of(opened: LoadedModel, options: TrainingDataOptions) -> Lineage:
    """Return the images to search. Nothing is left in the cache."""
    dataset = training_data_of(opened, options, _ignore, keep_cache=False)
    originals = Originals(dataset.training)
    if not originals.can_tell:
        raise NoTrainingData("The training images are all one picture, so copies cannot be told from new ones.")
    return Lineage(dataset, originals, bases_of(opened.model.spec, options.cache_dir))


def bases_of(spec: ModelSpec, cache_dir: str | None) -> Bases:
    """Follow a model's bases back for as long as they are runs whose data is still there."""
    options = TrainingDataOptions(cache_dir=cache_dir)
    datasets: list[Dataset] = []
    seen: set[str] = set()
    base = spec.base.base if spec.base else None
    while base and base not in seen and Path(base).suffix == ".pt" and not is_bare_name(base):
        seen.add(base)
        try:
            # If the very checkpoint has been pruned, any of its run tells the data.
            (path, checkpoint), _ = open_checkpoint(Path(base) if Path(base).exists() else Path(base).parent)
            if is_foreign(checkpoint):
                break
            datasets.append(_data_of(checkpoint, path, spec, options, _ignore, keep_cache=False))
        except TrainerError:
            lost = f"The run of its base, {base}, or that run's data has moved or changed."
            return Bases(datasets, is_whole=False, lost=lost)
        base = settings_of(checkpoint).section(FineTuningOptions).base
    return Bases(datasets, is_whole=base is None)


def _ignore(_: str) -> None:
    """Drop a warning, since training has given it."""
