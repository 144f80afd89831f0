"""Decode once: finding the store for some data and preprocessing, and building it if there is none."""

import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.core.files import PARTIAL_SUFFIX, atomic_write, sync_folder
from ddpm_trainer.core.locations import is_dataset_name
from ddpm_trainer.data.entries import Columns, Container, Findings, Unusable, all_entries, count_entries
from ddpm_trainer.data.images.decode import our_pillow_rules, reads_heic
from ddpm_trainer.data.images.resize import Target, measure_entry, resize_entry
from ddpm_trainer.data.sources.discover import read_containers
from ddpm_trainer.data.sources.downloads import fetch
from ddpm_trainer.data.sources.listing import File, list_files
from ddpm_trainer.data.store import Store, write_store
from ddpm_trainer.errors import TrainerError

BUNDLED = Path(__file__).parent / "bundled"

_DECODER_VERSION = 1  # raise it whenever the same file would give other pixels
_DEFAULT_SIDE = 64  # for images that are larger than this, or differ in size
_HASH_DIGITS = 16
_USUAL_CACHE_HOMES = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}


def default_cache_dir() -> Path:
    """Return $DDPM_TRAINER_CACHE, or else our folder in the user's cache."""
    if chosen := os.environ.get("DDPM_TRAINER_CACHE"):
        return Path(chosen)
    home = os.environ.get("XDG_CACHE_HOME") or _USUAL_CACHE_HOMES.get(sys.platform, "~/.cache")
    return Path(home).expanduser() / "ddpm-trainer"


def open_store(location: str | None, settings: ReadingOptions, *, keep: bool = True) -> Store:
    """Return the decoded images of `location`, or of the bundled data, and decode them if the cache has none.

    A size or a number of channels that `settings` leave open is taken from the images. Without `keep`, nothing is
    left in the cache folder.
    """
    source = _Source(location or str(BUNDLED), settings, keep=keep)
    size = settings.image_size
    channels = settings.channels
    if size is None or channels is None:
        natural_height, natural_width, natural_channels = source.natural_shape()
        size = size or (natural_height, natural_width)
        channels = channels or natural_channels  # type: ignore[assignment]
    assert size and channels
    return source.store(Target(*size, channels, settings.fit, settings.background))


def _hash(*things: object) -> str:
    """Return a short hash of the things' reprs."""
    return hashlib.sha256(ascii(things).encode()).hexdigest()[:_HASH_DIGITS]


class _Source:
    """The data at one location, and what the cache holds about it: its natural shape and its stores.

    Each of those is called <subject>-<state>. The first is a hash of what it is of, and the second of the state of
    the files, so that a new one can evict the stale.
    """

    def __init__(self, location: str, settings: ReadingOptions, *, keep: bool) -> None:
        self._location = location
        self._keep = keep
        self._root = Path(settings.cache_dir or default_cache_dir()).resolve()
        self._columns = Columns(settings.label_column, settings.caption_column)
        self._findings = Findings()
        self._identity = location if is_dataset_name(location) else str(Path(location).resolve())
        if not is_dataset_name(location) and self._root.is_relative_to(self._identity):
            raise TrainerError(f"The cache {self._root} would be inside the data. Choose another --cache-dir.")
        self._state = self._hash_state()

    def _hash_state(self) -> str:
        """Return a hash that changes with any of the files, and with the decoder."""
        state = hashlib.sha256(ascii((_DECODER_VERSION, reads_heic())).encode())
        for file in self._files():
            state.update(ascii((file.name, file.stamp, file.fault)).encode())
        return state.hexdigest()[:_HASH_DIGITS]

    def _files(self) -> Iterable[File]:
        return fetch(self._location, self._root) if is_dataset_name(self._location) else list_files(self._location)

    @cached_property
    def _containers(self) -> list[Container]:
        return read_containers(self._files(), self._columns, self._findings)

    def natural_shape(self) -> tuple[int, int, int]:
        """Return the height, width and channels that suit the images, from the cache or by measuring them."""
        path = self._root / f"{_hash(self._identity)}-{self._state}"
        with self._build_lock(path):
            with suppress(OSError, ValueError):
                height, width, channels = json.loads(path.read_bytes())
                return height, width, channels
            shape = self._measure()
            if self._keep:
                with atomic_write(path) as file:
                    file.write(json.dumps(shape).encode())
                _evict_others(path)
            return shape

    def _measure(self) -> tuple[int, int, int]:
        """Return the images' own size if all have one small size, or else the default, with 1 channel or 3."""
        default_size = (_DEFAULT_SIDE, _DEFAULT_SIDE)
        sizes: set[tuple[int, int]] = set()  # two of them mean the default size
        all_grey = True
        with our_pillow_rules(), ProgressBar("reading sizes", count_entries(self._containers), "file") as bar:
            for entry in all_entries(self._containers):
                bar.advance()
                size_is_open = len(sizes) < 2
                with suppress(Unusable):
                    size, grey = measure_entry(entry, exact_up_to=_DEFAULT_SIDE if size_is_open else 0)
                    # A large image brings a second size with it, and so settles the matter by itself.
                    new_sizes = {size} if max(size) <= _DEFAULT_SIDE else {size, default_size}
                    changes_size = size_is_open and not new_sizes <= sizes
                    changes_channels = all_grey and not grey
                    if changes_size or changes_channels:
                        resize_entry(entry, Target(1, 1, 1))  # raises for a file that will be skipped: it has no say
                        sizes |= new_sizes
                        all_grey = all_grey and grey
                if len(sizes) > 1 and not all_grey:
                    break
        height, width = sizes.pop() if len(sizes) == 1 else default_size
        return height, width, 1 if all_grey else 3

    def store(self, target: Target) -> Store:
        """Return the store of the images at `target`, from the cache or by decoding them."""
        path = self._root / f"{_hash(self._identity, target, self._columns)}-{self._state}"
        with self._build_lock(path):
            with suppress(OSError, ValueError):  # a store that has lost a file or part of one is built again
                return Store(path)
            if not self._keep:
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                    write_store(Path(folder), self._containers, target, self._findings)
                    return Store(Path(folder))
            self._build_store(path, target)
            return Store(path)

    def _build_store(self, path: Path, target: Target) -> None:
        """Clear away the stale stores, and write one that appears at `path` only when it is whole."""
        partial = path.with_suffix(PARTIAL_SUFFIX)
        shutil.rmtree(path, ignore_errors=True)
        _evict_others(path)
        try:
            partial.mkdir()
            write_store(partial, self._containers, target, self._findings)
            partial.rename(path)
            sync_folder(self._root)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    @contextmanager
    def _build_lock(self, path: Path) -> Iterator[None]:
        """Hold the lock of `path`'s subject, and explain any OSError inside the block.

        Of the processes that start together, the first builds and the rest find it done.
        """
        try:
            if not self._keep:
                yield
                return
            self._root.mkdir(parents=True, exist_ok=True)
            with FileLock(self._root / f".{_subject_of(path)}.lock"):
                yield
        except OSError as error:
            raise TrainerError(
                f"Cannot write the cache in {self._root}: {error.strerror or error}. Choose another --cache-dir."
            ) from error


def _subject_of(path: Path) -> str:
    return path.name.partition("-")[0]


def _evict_others(path: Path) -> None:
    """Delete what the cache holds about the same subject in other states. A run that uses one keeps its mapping."""
    for other in path.parent.glob(f"{_subject_of(path)}-*"):
        if other.is_dir():
            shutil.rmtree(other, ignore_errors=True)
        elif other != path:
            other.unlink(missing_ok=True)
