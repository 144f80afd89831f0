"""A run's data: the images that train, those held out, and a fingerprint of the former."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.config.section import Values
from ddpm_trainer.core.locations import absolute_data
from ddpm_trainer.data.cache import open_store
from ddpm_trainer.data.store import Store
from ddpm_trainer.data.stream import Examples, HeldOutBatches, TrainingStream
from ddpm_trainer.errors import TrainerError

_FAULTS_SHOWN = 20


@dataclass
class Dataset:
    stream: TrainingStream
    held_out: Examples | None
    classes: tuple[str, ...]
    """Empty unless the run is class-conditional."""
    settings: Values
    """Resolved, to be stored."""
    summary: str

    def validation(self, seed: int, batch_size: int) -> HeldOutBatches | None:
        return HeldOutBatches(self.held_out, seed, batch_size) if self.held_out else None


def usable_store(location: str | None, reading: ReadingOptions, keep: bool, warn: Callable[[str], None]) -> Store:
    """Names what was skipped, and refuses data that cannot be trained on."""
    store = open_store(location, reading, keep=keep)
    faults = [f"{name} {reason}" for name, reason in store.findings.skipped]
    where = (location and absolute_data(location)) or "the bundled data"
    more = f", and {len(faults) - 1} more; `ddpm-trainer check-data` lists them" if len(faults) > 1 else ""
    if not len(store):
        raise TrainerError(f"No usable image in {where}: {faults[0]}{more}." if faults else f"No images in {where}.")
    if faults and reading.strict:
        raise TrainerError(f"--strict refuses {where}: {faults[0]}{more}.")
    for line in [*(f"skipping: {fault}" for fault in faults[:_FAULTS_SHOWN]), *store.findings.notes]:
        warn(line)
    if len(faults) > _FAULTS_SHOWN:
        warn(f"skipping {len(faults) - _FAULTS_SHOWN} more; `ddpm-trainer check-data` lists them all")
    return store


def open_dataset(
    reading: ReadingOptions, usage: UsageOptions, with_captions: bool, keep: bool, warn: Callable[[str], None]
) -> Dataset:
    store = usable_store(reading.data, reading, keep, warn)
    height, width, channels = store.pixels.shape[1:]
    reading = reading.model_copy(update={"image_size": (height, width), "channels": channels})
    if usage.shift >= min(height, width):
        raise TrainerError(f"--shift {usage.shift} would move a {height}x{width} image out of its frame.")
    classes = _classes(store) if usage.class_conditional else ()

    own_split = store.held_out.astype(bool) & (not store.held_out.all())  # a test split by itself is just data
    share = usage.held_out
    if share is None:
        share = 0.0 if own_split.any() or usage.val_data or len(store) < 500 else min(0.02, 1000 / len(store))
    # By content, so an image stays on its side when others are added, and its copies are there with it.
    held = own_split | (store.digests % 2**32 < share * 2**32)
    if held.all():
        raise TrainerError(f"--held-out {share} leaves no image to train on.")
    if share and not held.any():
        warn(f"--held-out {share} holds out none of so few images, so there is no validation")
    training = Examples(store, ~held, classes, with_captions)

    held_out = Examples(store, held, classes, with_captions) if held.any() else None
    if usage.val_data:
        other = usable_store(usage.val_data, reading, keep, warn)
        held_out = Examples(other, np.ones(len(other), bool), classes, with_captions)

    resolved = {"held_out": share, "fingerprint": _fingerprint(training), "classes": classes}
    paths = (
        {"data": (reading.data and absolute_data(reading.data))},
        {"val_data": (usage.val_data and absolute_data(usage.val_data))},
    )
    settings = reading.model_copy(update=paths[0]).stored() | usage.model_copy(update=resolved | paths[1]).stored()
    in_classes = f" in {len(classes)} classes" if classes else ""
    summary = (
        f"Data: {len(training):,} images of {height}x{width}x{channels}{in_classes}"
        f", {len(held_out or ()):,} held out, from {settings.get('data', 'the bundled Fashion-MNIST sample')}"
    )
    return Dataset(TrainingStream(training, usage.flip, usage.shift), held_out, classes, settings, summary)


def _classes(store: Store) -> tuple[str, ...]:
    missing = np.flatnonzero((store.labels < 0) & ~store.held_out.astype(bool))
    if len(missing):
        raise TrainerError(
            f"--class-conditional needs labels, and {len(missing)} image(s) have none, such as "
            f"{store.names()[missing[0]]}. Use a subfolder for each class, or a metadata.csv."
        )
    return tuple(store.classes)


def _fingerprint(examples: Examples) -> str:
    """Of what the model is shown: not of names, places or times, nor of labels and captions that go unused."""
    digest = hashlib.sha256(examples.store.digests[examples.rows].astype("<i8").tobytes())
    digest.update(examples.labels(examples.rows).astype("<i8").tobytes())
    for caption in examples.captions(examples.rows) if examples.with_captions else ():
        digest.update(caption.encode() + b"\0")
    return digest.hexdigest()[:32]
