"""A run's data: the images that train, those held out, and a fingerprint of the former."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ddpm_trainer.config.data import (
    DataSpec,
    Detected,
    ReadingOptions,
    UsageOptions,
    largest_default_share,
    resolve_held_out_share,
)
from ddpm_trainer.config.inputs import InputOptions, Task
from ddpm_trainer.core.locations import absolute_data
from ddpm_trainer.core.text import hash_of_bytes
from ddpm_trainer.data.cache import SizeRule, open_store
from ddpm_trainer.data.entries import MachineFault
from ddpm_trainer.data.groups import (
    group_names,
    groups_of,
    have_twins_in,
    held_out_by_hash,
    held_out_groups,
    names_by,
    share_within,
    twins_of,
    without_leaks,
)
from ddpm_trainer.data.images.bucket_sizes import Size
from ddpm_trainer.data.images.value_ranges import Range
from ddpm_trainer.data.inspection import near_twins
from ddpm_trainer.data.manifest import Manifest, partner_digests
from ddpm_trainer.data.own_masks import with_masks
from ddpm_trainer.data.pairs import Pairs, cut_of_images, open_pairs, reading_with_inputs, settle_inputs, spares_colour
from ddpm_trainer.data.sources.companions import COMPANIONS_NOTE
from ddpm_trainer.data.sources.names import is_paperwork
from ddpm_trainer.data.sources.partners import SAME_PATH
from ddpm_trainer.data.store import Store
from ddpm_trainer.data.stream import Examples, TrainingStream
from ddpm_trainer.data.views import Tiles
from ddpm_trainer.errors import TrainerError

_FAULTS_SHOWN = 20
_FEW_PICTURES, _MUCH_SHRUNK = 50, 4
_MOST_DECODED_IN_A_DRY_RUN = 2000


@dataclass(frozen=True)
class Dataset:
    """A run's data, read and split."""

    spec: DataSpec
    training: Examples
    held_out: Examples | None
    manifest: Manifest

    @property
    def held_out_fingerprint(self) -> str:
        return _fingerprint(self.held_out) if self.held_out else ""

    @property
    def stream(self) -> TrainingStream:
        return TrainingStream(self.training, self.spec.usage, crops=bool(self.spec.reading.crops))

    def describe(self, *, in_buckets: bool = False) -> str:
        spec = self.spec
        channels, (height, width) = spec.reading.channels, spec.reading.image_size
        depth = f"{' of 16 bits' * (spec.reading.bits == 16)}{' with masks' * spec.reading.with_masks}"
        in_classes = f" in {len(spec.usage.classes)} classes" if spec.usage.classes else ""
        what = "pairs" if self.training.pairs else "images"
        if spec.reading.crops:
            what = "tiles" if isinstance(self.training.store, Tiles) else f"{what} for crops"
        elif spec.reading.pixel_art:
            what = "pixel-art images"
        sizes = np.unique(self.training.store.whole_sizes[self.training.rows], axis=0).tolist() if in_buckets else []
        if len(sizes) == 1:
            height, width = sizes[0]
        form = f"in {len(sizes)} buckets of about {width}x{height}" if len(sizes) > 1 else f"of {width}x{height}"
        return (
            f"Data: {len(self.training):,} {what} {form}x{channels}{depth}{in_classes}, "
            f"{len(self.held_out or ()):,} held out, from {spec.reading.data or 'the bundled Fashion-MNIST sample'}"
        )

    def advice_on_crops(self) -> str | None:
        """Return a suggestion, if the data is a few large pictures that become thumbnails, and may be textures."""
        store, count = self.training.store, len(self.training)
        shrinking = 1 / float(np.median(store.scales(self.spec.reading.fit)))
        is_annotated = self.spec.inputs or self.spec.usage.classes or self.spec.reading.with_masks
        if self.spec.reading.crops or is_annotated or count >= _FEW_PICTURES or shrinking < _MUCH_SHRUNK:
            return None
        return (
            f"Only {count} picture(s) are trained on, each shrunk about {shrinking:.0f} times. To learn their texture "
            "at its own resolution, and then draw any size, give --crops."
        )


@dataclass(frozen=True)
class DataReader:
    """Opens data through the cache, names what was skipped, and refuses what cannot be trained on."""

    warn: Callable[[str], None]
    keep_cache: bool = True
    """If not, as in a dry run, nothing is left in the cache folder."""
    size_rule: SizeRule = field(default_factory=SizeRule)
    buckets: tuple[Size, ...] = ()
    """Sizes, at one of which each image is kept besides. See buckets.py."""
    manifest: Manifest = field(default_factory=Manifest)
    """It knows the images of any earlier launch, and notes all that are read now."""

    def dataset(
        self,
        reading: ReadingOptions,
        usage: UsageOptions,
        *,
        with_captions: bool = False,
        inputs: InputOptions | None = None,
        role: str = "data",
    ) -> Dataset:
        """Return the data of a run. Any `inputs` must have come through `check_inputs`. `role` is for the manifest.

        A run keeps what was detected when it began. That overrules a guess that would now give it other examples.
        """
        read = partial(DataReader._dataset, usage=usage, with_captions=with_captions, inputs=inputs, role=role)
        if not usage.fingerprint:
            dataset = read(self, reading)
            reading = dataset.spec.reading.but(detected=_detected_in(dataset))
            return replace(dataset, spec=replace(dataset.spec, reading=reading))
        if not (stored := reading.detected):
            return read(self, reading)

        def as_it_began() -> Dataset | None:
            noted = dict(self.manifest.entries)
            with suppress(TrainerError):
                dataset = read(replace(self, warn=lambda _: None), reading, as_detected=True)
                if _has_the_examples(dataset, usage):
                    self.warn("The data is read as it was when the run began, by the table [detected] of config.toml.")
                    return dataset
            self.manifest.entries = noted
            return None

        # The open settings go first: their store is in the cache, and they follow data that has been rearranged.
        try:
            dataset = read(self, reading)
        except TrainerError as error:
            if isinstance(error, MachineFault) or not (earlier := as_it_began()):
                raise
            return earlier
        now = _detected_in(dataset)
        # A fingerprint knows an image by its file too, and so misses another range.
        is_alike = _has_the_examples(dataset, usage) and now.value_ranges == stored.value_ranges
        guesses_alike = now == stored and dataset.spec.usage.classes == usage.classes
        return dataset if is_alike or guesses_alike else as_it_began() or dataset

    def _dataset(
        self,
        reading: ReadingOptions,
        usage: UsageOptions,
        *,
        with_captions: bool,
        inputs: InputOptions | None,
        role: str,
        as_detected: bool = False,
    ) -> Dataset:
        # A stored fingerprint and --strict are each a question about every file.
        needs_all = self.keep_cache or reading.strict or usage.fingerprint is not None
        reading = reading_with_inputs(reading, inputs)
        if as_detected and reading.detected:
            as_it_began = reading.as_detected(usage.classes)
            store, pairs = self._open(as_it_began, inputs, role, value_ranges=reading.detected.value_ranges)
        else:
            store, pairs = self._open(reading, inputs, role, None if needs_all else _MOST_DECODED_IN_A_DRY_RUN)
        if needs_all or len(store) <= _MOST_DECODED_IN_A_DRY_RUN:
            store = self.grouped(store, reading.group_by, role)
        height, width = store.pixels.shape[1:3]
        found = {"channels": store.channels, "bits": store.bits, "bands": store.bands, "own_form": store.own_form}
        reading = reading.but(image_size=(height, width), **found)
        if usage.shift >= min(height, width):
            raise TrainerError(f"--shift {usage.shift} would move a {width}x{height} image out of its frame.")
        has_numbers = len(usage.classes) == len(store.classes) and all(map(str.isdecimal, usage.classes))
        if reading.guesses_as_release_2 and has_numbers:
            store.classes = list(usage.classes)  # such a run knew the classes of arrays by their numbers alone
        classes = self._classes(store) if usage.class_conditional else ()
        inputs = inputs and settle_inputs(inputs, store, pairs, reading)

        def examples(store: Store, pairs: Pairs | None, chosen: np.ndarray) -> Examples:
            return Examples(store, chosen, classes, with_captions=with_captions, inputs=inputs, pairs=pairs)

        usable = _usable_rows(store, pairs)
        is_held_out, share = self._split(store, usable, usage, reading, has_inputs=inputs is not None)
        training = examples(store, pairs, usable & ~is_held_out)
        fingerprint = _fingerprint(training)
        self.manifest.note_examples(training, role)

        other, other_pairs = store, pairs
        if usage.val_data:
            of_validation = reading.for_other_images().but(data=usage.val_data, mask_data=None)
            its_inputs = inputs and inputs.but(condition_data=inputs.val_condition_data)
            other, other_pairs = self._open(of_validation, its_inputs, "validation", value_ranges=store.value_ranges)
            is_held_out = _usable_rows(other, other_pairs)
        if not reading.splits_by_file:
            leaks = self._leaks(training, fingerprint, other, reading.group_by)
            is_held_out = without_leaks(other, is_held_out, leaks, self.warn)
        held_out = examples(other, other_pairs, is_held_out)
        training, held_out = _as_shown(training, reading), _as_shown(held_out, reading)

        reading = reading.but(data=reading.data and absolute_data(reading.data), metadata=reading.source.metadata)
        val_data = usage.val_data and absolute_data(usage.val_data)
        spec = DataSpec(
            reading, usage.but(held_out=share, val_data=val_data, fingerprint=fingerprint, classes=classes), inputs
        )
        return Dataset(spec, training, held_out or None, self.manifest)

    def examples(
        self,
        location: str,
        reading: ReadingOptions,
        classes: Sequence[str] = (),
        *,
        with_captions: bool = False,
        inputs: InputOptions | None = None,
        with_twins: bool = False,
    ) -> Examples:
        """Return every image at a location, whatever its split. Any `inputs` are those that a run has stored."""
        store, pairs = self._open(
            reading.for_other_images().but(data=location, with_masks=False, mask_data=None), inputs, location
        )
        if with_twins:
            store = self.grouped(store, None, location)
        usable = _usable_rows(store, pairs)
        examples = Examples(store, usable, classes, with_captions=with_captions, inputs=inputs, pairs=pairs)
        return _as_shown(examples, reading)

    def grouped(self, store: Store, group_by: str | None, role: str) -> Store:
        """Return the store with its twins and its groups. Images that the manifest knows keep those that they had."""
        twins, groups = self.manifest.groups(store, role)
        if (twins < 0).any():
            found = twins_of(store, keep=self.keep_cache)
            names = group_names(store, group_by, self.warn) if group_by else []
            twins, groups = _completed(twins, found), _completed(groups, groups_of(store, found, names))
        return self.manifest.note(store.known_as(store.digests, twins, groups), role)

    def _open(
        self,
        reading: ReadingOptions,
        inputs: InputOptions | None,
        role: str,
        most_decoded: int | None = None,
        value_ranges: Mapping[str, Range] | None = None,
    ) -> tuple[Store, Pairs | None]:
        """Return the images of `reading.data`, and their inputs if those are in files too."""
        reading.refuse_stray_masks(inputs)
        cut = replace(cut_of_images(reading, inputs), buckets=self.buckets)
        store = open_store(
            reading.data,
            reading,
            keep=self.keep_cache,
            most_decoded=most_decoded,
            value_ranges=value_ranges,
            cut=cut,
            spares_colour=role != "data" or spares_colour(inputs),
            size_rule=self.size_rule.for_inputs(inputs, reading),
        )
        self._check(store, reading)
        store = self.manifest.identified(store, role, by_file=reading.splits_by_file)

        def identify(other: Store, its_role: str) -> Store:
            return self.manifest.identified(other, f"{role}: {its_role}", by_file=reading.splits_by_file)

        tell = partial(self._tell, reading=reading)
        if reading.with_masks or reading.mask_data:
            store = with_masks(store, reading, cut, tell, identify, keep=self.keep_cache)
        if inputs is None or inputs.task is not Task.PAIRS:
            return store, None
        pairs = open_pairs(store, reading, inputs, identify, keep=self.keep_cache)
        tell(pairs.faults, pairs.notes)
        return store, pairs

    def _leaks(self, training: Examples, fingerprint: str, other: Store, group_by: str | None) -> np.ndarray:
        """Return which images of a store, the training images' own or another, belong together with one of those."""
        if other is training.store:
            return np.isin(other.groups, other.groups[training.rows])
        leaks = have_twins_in(training, fingerprint, other, keep=self.keep_cache)
        if group_by:
            trained = set(np.array(names_by(training.store, group_by))[training.rows].tolist()) - {""}
            leaks |= np.array([name in trained for name in names_by(other, group_by)])
        return leaks

    def _check(self, store: Store, reading: ReadingOptions) -> None:
        faults = [f"{name} {reason}" for name, reason in store.findings.skipped]
        if not len(store):
            if faults:
                raise TrainerError(f"No usable image in {_place(reading)}: {_first_of(faults)}.")
            raise TrainerError(" ".join([f"No images in {_place(reading)}.", *store.findings.notes[-1:]]))
        uses_masks = reading.with_masks or reading.mask_data
        self._tell(
            faults, [note for note in store.findings.notes if not (uses_masks and COMPANIONS_NOTE in note)], reading
        )
        if ignored := [name for name in store.findings.ignored if not is_paperwork(name)]:
            self.warn(f"{len(ignored):,} file(s) are ignored, as not images, such as {ignored[0]}.")

    def _tell(self, faults: Sequence[str], notes: Sequence[str], reading: ReadingOptions) -> None:
        if faults and reading.strict:
            raise TrainerError(f"--strict refuses {_place(reading)}: {_first_of(faults)}.")
        for fault in faults[:_FAULTS_SHOWN]:
            self.warn(f"skipping: {fault}")
        if len(faults) > _FAULTS_SHOWN:
            self.warn(f"skipping {len(faults) - _FAULTS_SHOWN} more; `ddpm-trainer check-data` lists them all")
        for note in notes:
            self.warn(note)

    def _classes(self, store: Store) -> tuple[str, ...]:
        unlabelled = np.flatnonzero((store.labels < 0) & ~store.held_out.astype(bool))
        if len(unlabelled):
            raise TrainerError(
                f"--class-conditional needs labels, and {len(unlabelled)} image(s) have none, such as "
                f"{store.names()[unlabelled[0]]}. Use a subfolder for each class, or a metadata.csv."
            )
        if len(store.classes) == 1:
            self.warn(
                f"Every image has the one class {store.classes[0]}, so --class-conditional has nothing to tell apart. "
                "If a table has the labels, give --label-column."
            )
        for note in near_twins(store.classes):
            self.warn(note)
        return tuple(store.classes)

    def _split(
        self, store: Store, usable: np.ndarray, usage: UsageOptions, reading: ReadingOptions, *, has_inputs: bool
    ) -> tuple[np.ndarray, float]:
        """Return which usable rows are held out, and the share that was chosen by hash beside the data's own split."""
        own_split = (
            store.held_out.astype(bool) & usable & (not store.held_out[usable].all())
        )  # by itself it is just data
        share = resolve_held_out_share(
            usage, int(usable.sum()), has_own_split=bool(own_split.any()), has_inputs=has_inputs
        )
        is_held_out, rest = own_split.copy(), usable & ~own_split
        if reading.splits_by_file:
            is_held_out[rest] = held_out_by_hash(store.digests[rest], share)
        else:
            if usage.held_out is None:  # the luck of the hash must not cost a small set more than is promised
                share = share_within(store.groups[rest], share, largest_default_share(has_inputs=has_inputs))
            is_held_out[rest] = held_out_groups(store.groups[rest], share)
        if is_held_out[usable].all():
            raise TrainerError(f"--held-out {share} leaves no image to train on.")
        if share and not is_held_out.any():
            self.warn(f"--held-out {share} holds out none of so few different images, so there is no validation")
        return is_held_out, share


def _as_shown(examples: Examples, reading: ReadingOptions) -> Examples:
    """Return the examples, or for new images from crops their tiles. A picture's are all on one side of the split."""
    if not reading.crops or examples.inputs:
        return examples
    tiles = Tiles(examples.store)
    chosen = np.isin(tiles.rows_in_store, examples.rows)
    return Examples(tiles, chosen, examples.classes, with_captions=examples.with_captions)


def _has_the_examples(dataset: Dataset, stored: UsageOptions) -> bool:
    return (dataset.spec.usage.fingerprint, dataset.spec.usage.classes) == (stored.fingerprint, stored.classes)


def _detected_in(dataset: Dataset) -> Detected:
    store = dataset.training.store
    pairs = dataset.training.pairs
    rule = pairs.rule if pairs and pairs.rule != SAME_PATH else None
    return Detected(**store.findings.detected, pair_names=rule, value_ranges=store.value_ranges or None)


def _completed(known: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Return the known labels, and in place of each -1 that of a known image that it was found with, or a new one."""
    joined = dict(zip(found[known >= 0].tolist(), known[known >= 0].tolist(), strict=True))
    return np.where(known >= 0, known, [joined.get(label, label) for label in found.tolist()])


def _usable_rows(store: Store, pairs: Pairs | None) -> np.ndarray:
    return store.has_partners & (pairs.is_paired if pairs else True)


def _place(reading: ReadingOptions) -> str:
    return absolute_data(reading.data) if reading.data else "the bundled data"


def _first_of(faults: Sequence[str]) -> str:
    more = f", and {len(faults) - 1} more; `ddpm-trainer check-data` lists them" if len(faults) > 1 else ""
    return faults[0] + more


def _fingerprint(examples: Examples) -> str:
    """Return a hash of what the model is shown: not of names, places or times, nor of unused labels and captions."""
    rows = examples.rows
    numbers = [examples.store.digests[rows], examples.class_ids(rows)]
    if examples.pairs:
        numbers.append(examples.input_digests(rows))
    if (joined := partner_digests(examples)).any():
        numbers.append(joined)
    captions = [caption.encode() + b"\0" for caption in examples.captions(rows)] if examples.with_captions else []
    return hash_of_bytes([*(each.astype("<i8").tobytes() for each in numbers), *captions])
