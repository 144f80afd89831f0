"""Decode once: finding the store for some data and preprocessing, and building it if there is none."""

import errno
import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from platformdirs import user_cache_path

from ddpm_trainer.config.data import PICTURE_CHANNELS, ReadingOptions
from ddpm_trainer.config.inputs import InputOptions
from ddpm_trainer.core.files import PARTIAL_SUFFIX, atomic_write, sync_folder
from ddpm_trainer.core.locations import is_dataset_name
from ddpm_trainer.core.text import hash_of, hash_of_bytes
from ddpm_trainer.data.building import decoding_some, write_store
from ddpm_trainer.data.entries import Container, Findings, explaining_machine_faults
from ddpm_trainer.data.images.decode import our_pillow_rules, reads_heic
from ddpm_trainer.data.images.measurements import Depth
from ddpm_trainer.data.images.resize import Cut, Target
from ddpm_trainer.data.images.value_ranges import ANY_KIND, Range, ValueRanges
from ddpm_trainer.data.natural_form import is_nearly_grey, natural_shape, usual_depth
from ddpm_trainer.data.pixel_art import Look, as_pixel_art, look_at
from ddpm_trainer.data.private_cache import own_folder, private_folder
from ddpm_trainer.data.sources.discover import read_containers
from ddpm_trainer.data.sources.listing import File, fetch, list_files
from ddpm_trainer.data.store import Store, is_as_written, write_checksums
from ddpm_trainer.errors import TrainerError

BUNDLED = Path(__file__).parent / "bundled"

_DECODER_VERSION = 7  # raise it whenever the same files and settings would give another store
_HASH_DIGITS = 16


@dataclass(frozen=True)
class SizeRule:
    """How a size that nobody has given is chosen."""

    default_side: int = 64
    """For images that are larger than this, or differ in size."""
    multiple: int = 1
    """The sides are rounded down to one of this."""

    def for_inputs(self, inputs: InputOptions | None, reading: ReadingOptions) -> "SizeRule":
        """Return a rule for sizes that an upscaling model's factor divides. Refuse a given size that it does not."""
        if inputs is None:
            return self
        if any(side % inputs.factor for side in reading.image_size or ()):
            raise TrainerError(f"--condition {inputs.condition} needs an --image-size that {inputs.factor} divides.")
        return replace(self, multiple=math.lcm(self.multiple, inputs.factor))


_MIDDLE, _USUAL_SIZES = Cut(), SizeRule()


def default_cache_dir() -> Path:
    """Return $DDPM_TRAINER_CACHE, or else our folder in the user's cache."""
    if chosen := os.environ.get("DDPM_TRAINER_CACHE"):
        return Path(chosen)
    return user_cache_path("ddpm-trainer", appauthor=False)


def open_store(
    location: str | None,
    settings: ReadingOptions,
    *,
    keep: bool = True,
    most_decoded: int | None = None,
    value_ranges: Mapping[str, Range] | None = None,
    cut: Cut = _MIDDLE,
    size_rule: SizeRule = _USUAL_SIZES,
    frames: Mapping[str, tuple[int, int]] | None = None,
    spares_colour: bool = True,
) -> Store:
    """Return the decoded images of `location`, or of the bundled data, and decode them if the cache has none.

    A size, a depth or channels that `settings` leave open are taken from the images. `value_ranges` are those of
    another store, which this one is to share. Without `keep`, nothing is left in the cache folder, and `most_decoded`
    may then limit the files that are decoded: the others are only counted. `frames` gives some files, by name, a
    height and a width to be stretched to. Unless it `spares_colour`, a set with hardly any is read as grey.
    """
    given_ranges = {ANY_KIND: settings.value_range} if settings.value_range else value_ranges or {}
    with (
        explaining_machine_faults(location or BUNDLED),
        nullcontext() if keep else tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
    ):
        dry_run = _DryRun(Path(scratch), most_decoded) if scratch else None
        source = _Source(location or str(BUNDLED), settings, ValueRanges(given_ranges), dry_run)
        size, depth = settings.image_size, source.depth_for(settings)
        if size is None or not depth.channels:
            height, width, channels = source.natural_shape(size_rule.default_side, depth, halved=bool(cut.half))
            multiple = size_rule.multiple
            size = size or (max(1, height // multiple) * multiple, max(1, width // multiple) * multiple)
            is_grey = not depth.channels and (channels == 1 or (not spares_colour and source.is_nearly_grey()))
            depth = depth._replace(channels=depth.channels or (1 if is_grey else channels))
        look = (settings.fit, settings.background, settings.resize_filter)
        target = Target(*size, depth.channels, *look, cut, depth.bits, depth.are_bands)
        return source.store(target, frames or {})


def with_pixel_art_settled(settings: ReadingOptions, *, keep: bool = True) -> ReadingOptions:
    """Return the settings with `pixel_art` on or off, and if it is on with the form that suits the pictures."""
    if settings.pixel_art is False or settings.data is None or settings.with_masks:
        return settings
    ranges = ValueRanges({ANY_KIND: settings.value_range} if settings.value_range else {})
    with explaining_machine_faults(settings.data), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        source = _Source(settings.data, settings, ranges, None if keep else _DryRun(Path(scratch), None))
        if not settings.pixel_art and source.depth_for(settings)[1:] != (8, False):
            return settings.but(pixel_art=False)
        return as_pixel_art(settings, source.look(is_known=bool(settings.pixel_art)))


class _DryRun(NamedTuple):
    """How to read without writing to the cache."""

    scratch: Path
    most_decoded: int | None


def _hash(*things: object) -> str:
    """Return a short hash of the things' reprs."""
    return hash_of(things, _HASH_DIGITS)


class _Source:
    """The data at one location, and what the cache holds about it: its natural shape and its stores.

    Each of those is called <subject>-<state>. The first is a hash of what it is of, and the second of the state of
    the files, so that a new one can evict the stale.
    """

    def __init__(self, location: str, settings: ReadingOptions, ranges: ValueRanges, dry_run: _DryRun | None) -> None:
        self._location = location
        self._ranges = ranges
        self._dry_run = dry_run
        self._cache_dir = Path(settings.cache_dir or default_cache_dir()).resolve()
        self._root = own_folder(self._cache_dir)
        self._spec = settings.source.but(pair_names=None)
        self._findings = Findings()
        self._identity = location if is_dataset_name(location) else str(Path(location).resolve())
        if not is_dataset_name(location) and self._root.is_relative_to(self._identity):
            raise TrainerError(f"The cache {self._cache_dir} would be inside the data. Choose another --cache-dir.")
        if not dry_run:
            with self._explaining_errors():
                private_folder(self._cache_dir)
        self._subject = (self._identity, self._spec, ranges.given)
        self._state = self._hash_state()

    def _hash_state(self) -> str:
        """Return a hash that changes with any of the files, and with the decoder."""
        table = self._spec.metadata or ""
        files = chain(self._files(), list_files(table) if Path(table).is_absolute() else ())
        states = chain(
            [(_DECODER_VERSION, reads_heic(), bool(find_spec("imagecodecs")))],
            ((file.name, file.stamp, file.fault) for file in files),
        )
        return hash_of_bytes((ascii(state).encode() for state in states), _HASH_DIGITS)

    def _files(self) -> Iterable[File]:
        if not is_dataset_name(self._location):
            return list_files(self._location)
        return fetch(self._location, self._spec.hf_config, self._root, self._dry_run.scratch if self._dry_run else None)

    @cached_property
    def _containers(self) -> list[Container]:
        containers = read_containers(self._files(), self._spec, self._ranges, self._findings)
        if self._dry_run and self._dry_run.most_decoded:
            return decoding_some(containers, self._dry_run.most_decoded)
        return containers

    def depth_for(self, settings: ReadingOptions) -> Depth:
        """Return the depth that is given, completed from the images. Open channels of pictures are left as 0."""
        channels, bits, bands = settings.channels, settings.bits, settings.bands
        if bits is None or bands is None or (bands and not channels):
            usual = Depth(*self._asked(("depth",), usual_depth))
            bits, bands = bits or usual.bits, usual.are_bands if bands is None else bands
            channels = channels or (usual.channels if bands else 0)
        if channels and channels not in PICTURE_CHANNELS and not bands:
            raise TrainerError(f"--channels {channels} is for images of that many bands. Pictures have 1, 3 or 4.")
        return Depth(channels or 0, bits, bands)

    def is_nearly_grey(self) -> bool:
        return self._asked(("grey",), lambda containers: [is_nearly_grey(containers, self._ranges)])[0]

    def natural_shape(self, default_side: int, depth: Depth, *, halved: bool) -> tuple[int, int, int]:
        """Return the height, width and channels that suit the images, from the cache or by measuring them."""
        one_pixel = Target(1, 1, depth.channels if depth.are_bands else 1, bands=depth.are_bands, ranges=self._ranges)
        measure = partial(natural_shape, default_side=default_side, one_pixel=one_pixel, halved=halved)
        return self._asked((default_side, halved, one_pixel), measure)

    def look(self, *, is_known: bool) -> Look:
        """Return what the images show of being pixel art."""
        return Look(*self._asked(("look", is_known), partial(look_at, is_known=is_known)))

    def _asked(self, question: tuple[object, ...], answer: Callable[[list[Container]], Any]) -> Any:
        """Return an answer about the images as JSON gives it back, from the cache if it is there."""
        path = self._root / f"{_hash(self._subject, *question)}-{self._state}"
        if found := _cached_answer(path):  # without the lock, which a read-only disk cannot give
            return found
        with self._build_lock(path), our_pillow_rules():
            if found := _cached_answer(path):
                return found
            containers, before = self._containers, self._findings.snapshot()
            content = json.dumps(answer(containers))
            self._findings.restore(before)  # decoding meets the same files again, and only that is to count them
            if not self._dry_run:
                with atomic_write(path) as file:
                    file.write(content.encode())
                _evict_others(path)
            return json.loads(content)

    def store(self, target: Target, frames: Mapping[str, tuple[int, int]]) -> Store:
        """Return the store of the images at `target`, from the cache or by decoding them."""
        path = self._root / f"{_hash(self._subject, target, bool(frames))}-{_hash(self._state, frames)}"
        if (store := _cached_store(path)) is not None:
            return store
        with self._build_lock(path):
            if (store := _cached_store(path)) is not None:
                return store
            if frames:
                self._containers = [
                    container.with_each(lambda _, entry: entry._replace(frame=frames.get(entry.name)))
                    for container in self._containers
                ]
            if self._dry_run:
                self._write_store(self._dry_run.scratch, target)
                return Store(self._dry_run.scratch)
            self._build_store(path, target)
            return Store(path)

    def _write_store(self, folder: Path, target: Target) -> None:
        write_store(folder, self._containers, replace(target, ranges=self._ranges), self._spec, self._findings)

    def _build_store(self, path: Path, target: Target) -> None:
        """Clear away the stale stores, and write one that appears at `path` only when it is whole."""
        partial = path.with_suffix(PARTIAL_SUFFIX)
        shutil.rmtree(path, ignore_errors=True)
        _evict_others(path)
        try:
            partial.mkdir()
            self._write_store(partial, target)
            write_checksums(partial)
            partial.rename(path)
            sync_folder(self._root)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    @contextmanager
    def _build_lock(self, path: Path) -> Iterator[None]:
        """Hold the lock of `path`'s subject, and explain any OSError inside the block.

        Of the processes that start together, the first builds and the rest find it done.
        """
        with self._explaining_errors():
            if self._dry_run:
                yield
                return
            with FileLock(private_folder(self._cache_dir) / f".{_subject_of(path)}.lock"):
                yield

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOMEM, errno.EMFILE, errno.ENFILE):  # another folder would not help
                raise
            was_deleted = isinstance(error, FileNotFoundError)
            advice = "If it was deleted meanwhile, launch again" if was_deleted else "Choose another --cache-dir"
            raise TrainerError(
                f"Cannot write the cache in {self._cache_dir}: {error.strerror or error}. {advice}."
            ) from error


def _cached_answer(path: Path) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


def _cached_store(path: Path) -> Store | None:
    """Return the store at `path`, unless it is missing, is damaged or has lost a file."""
    with suppress(OSError, ValueError):
        if is_as_written(path):
            return Store(path)
    return None


def _subject_of(path: Path) -> str:
    return path.name.partition("-")[0]


def _evict_others(path: Path) -> None:
    """Delete what the cache holds about the same subject in other states. A run that uses one keeps its mapping."""
    for other in path.parent.glob(f"{_subject_of(path)}-*"):
        if other.is_dir():
            shutil.rmtree(other, ignore_errors=True)
        elif other != path:
            other.unlink(missing_ok=True)
