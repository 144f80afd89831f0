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
from ddpm_trainer.data.entries import Columns, Container, Findings, Unusable
from ddpm_trainer.data.images.decode import our_pillow_rules, reads_heic
from ddpm_trainer.data.images.resize import Target, measure_entry, resize_entry
from ddpm_trainer.data.sources.discover import read_parts
from ddpm_trainer.data.sources.downloads import fetch
from ddpm_trainer.data.sources.listing import File, list_files
from ddpm_trainer.data.store import Store, write_store
from ddpm_trainer.errors import TrainerError

BUNDLED = Path(__file__).parent / "bundled"

_DECODER_VERSION = 1  # raise it whenever the same file would give other pixels
_DEFAULT_SIDE = 64


def default_cache_dir() -> Path:
    if chosen := os.environ.get("DDPM_TRAINER_CACHE"):
        return Path(chosen)
    usual = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}.get(sys.platform, "~/.cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser() / "ddpm-trainer"


def open_store(location: str | None, settings: ReadingOptions, keep: bool = True) -> Store:
    """Without `keep`, nothing is left in the cache folder."""
    source = _Source(location or str(BUNDLED), settings, keep)
    size, channels = settings.image_size, settings.channels
    if size is None or channels is None:
        height, width, own_channels = source.natural_shape()
        size, channels = size or (height, width), channels or own_channels  # type: ignore[assignment]
    assert size and channels
    return source.store(Target(*size, channels, settings.fit, settings.background))


def _hash(*things: object) -> str:
    return hashlib.sha256(ascii(things).encode()).hexdigest()[:16]


class _Source:
    """An entry in the cache is called <what it is of>-<the state of the files>, so a new one can evict the stale."""

    def __init__(self, location: str, settings: ReadingOptions, keep: bool) -> None:
        self._location, self._keep = location, keep
        self._root = Path(settings.cache_dir or default_cache_dir()).resolve()
        self._columns, self._findings = Columns(settings.label_column, settings.caption_column), Findings()
        self._identity = location if is_dataset_name(location) else str(Path(location).resolve())
        if not is_dataset_name(location) and self._root.is_relative_to(self._identity):
            raise TrainerError(f"The cache {self._root} would be inside the data. Choose another --cache-dir.")
        state = hashlib.sha256(ascii((_DECODER_VERSION, reads_heic())).encode())
        for file in self._files():
            state.update(ascii((file.name, file.stamp, file.fault)).encode())
        self._state = state.hexdigest()[:16]

    def _files(self) -> Iterable[File]:
        return fetch(self._location, self._root) if is_dataset_name(self._location) else list_files(self._location)

    @cached_property
    def _parts(self) -> list[Container]:
        return read_parts(self._files(), self._columns, self._findings)

    def natural_shape(self) -> tuple[int, int, int]:
        path = self._root / f"{_hash(self._identity)}-{self._state}"
        with self._turn_to_build(path):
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
        sizes: set[tuple[int, int]] = set()
        all_grey, large = True, (_DEFAULT_SIDE, _DEFAULT_SIDE)
        with our_pillow_rules(), ProgressBar("reading sizes", sum(part.count for part in self._parts), "file") as bar:
            for entry in (entry for part in self._parts for entry in part.entries()):
                bar.advance()
                with suppress(Unusable):
                    size, grey = measure_entry(entry, _DEFAULT_SIDE if len(sizes) < 2 else 0)
                    adds = {size} if max(size) <= _DEFAULT_SIDE else {size, large}
                    if (len(sizes) < 2 and not adds <= sizes) or (all_grey and not grey):
                        resize_entry(entry, Target(1, 1, 1))  # a file that will be skipped must not decide
                        sizes, all_grey = sizes | adds, all_grey and grey
                if len(sizes) > 1 and not all_grey:
                    break
        height, width = sizes.pop() if len(sizes) == 1 else large
        return height, width, 1 if all_grey else 3

    def store(self, target: Target) -> Store:
        path = self._root / f"{_hash(self._identity, target, self._columns)}-{self._state}"
        with self._turn_to_build(path):
            with suppress(OSError, ValueError):  # a store that has lost a file or part of one is built again
                return Store(path)
            if not self._keep:
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                    write_store(Path(folder), self._parts, target, self._findings)
                    return Store(Path(folder))
            partial = path.with_suffix(PARTIAL_SUFFIX)
            shutil.rmtree(path, ignore_errors=True)
            _evict_others(path)
            try:
                partial.mkdir()
                write_store(partial, self._parts, target, self._findings)
                partial.rename(path)
                sync_folder(self._root)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            return Store(path)

    @contextmanager
    def _turn_to_build(self, path: Path) -> Iterator[None]:
        """Of the processes that start together, the first builds and the rest find it done."""
        try:
            if not self._keep:
                yield
                return
            self._root.mkdir(parents=True, exist_ok=True)
            with FileLock(self._root / f".{path.name.partition('-')[0]}.lock"):
                yield
        except OSError as error:
            raise TrainerError(
                f"Cannot write the cache in {self._root}: {error.strerror or error}. Choose another --cache-dir."
            ) from error


def _evict_others(path: Path) -> None:
    """A run that is using one of them keeps its mapping."""
    for other in path.parent.glob(f"{path.name.partition('-')[0]}-*"):
        if other.is_dir():
            shutil.rmtree(other, ignore_errors=True)
        elif other != path:
            other.unlink(missing_ok=True)
