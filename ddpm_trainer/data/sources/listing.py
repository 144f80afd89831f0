"""Listing the files of a folder, a pattern or a named data set, without looping through links and without clutter."""

import glob
import math
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from braceexpand import braceexpand
from filelock import FileLock

from ddpm_trainer.core.files import atomic_write, make_folder
from ddpm_trainer.core.hub import reason_for
from ddpm_trainer.core.locations import HUB_DATASET_PREFIX, TORCHVISION_DATASETS
from ddpm_trainer.data.entries import Unusable, blaming_the_file, raise_machine_fault
from ddpm_trainer.errors import TrainerError, first_line, import_extra

_CLUTTER = {
    "__macosx",
    "thumbs.db",
    "desktop.ini",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "__pycache__",
}

_TEXT_SUFFIXES = (".txt", ".caption", ".cls", ".json", ".jsonl", ".csv", ".tsv")  # these come along with a pattern
_BRACE_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)")
_MOST_SHARDS = 10_000_000

# The stamps of what is not a regular file.
_FOLDER = "folder"
_SPECIAL = "special"  # a pipe, a socket or a device


class File(NamedTuple):
    """One listed file, not yet opened."""

    name: str
    """The path relative to the data, with forward slashes."""
    path: str
    stamp: str
    """Text that changes whenever the content can have."""
    fault: str = ""
    """The reason why it cannot be read, if any."""


def is_clutter(segment: str) -> bool:
    """Return whether a file or folder of this name is hidden, or was left by an operating system or a tool."""
    return segment.startswith(".") or segment.lower() in _CLUTTER


def list_files(location: str) -> Iterator[File]:
    """Yield the files of a folder, a single file, or those that match a pattern, in an order that never varies."""
    if Path(location).is_dir():
        yield from _walk(location)
    elif Path(location).exists():
        yield _describe(Path(location).name, location)
    else:
        yield from _list_pattern(location)


def read_file(path: str, limit: int) -> bytes:
    """Return the content of a file of up to `limit` bytes, or raise `Unusable`."""
    with blaming_the_file(path, "cannot be opened"):
        if Path(path).stat().st_size > limit:
            raise over_the_limit(limit)
        return Path(path).read_bytes()


def over_the_limit(limit: int) -> Unusable:
    return Unusable(f"is over the limit of {limit // 2**20} MiB")


def _list_pattern(pattern: str) -> Iterator[File]:
    """Yield the files that match a pattern, the text files beside them, and the files in folders that match."""
    matches: set[Path] = set()
    for expanded in _expand_braces(pattern):
        matches.update(map(Path, glob.glob(expanded, recursive=True)))  # noqa: PTH207
    if not matches:
        raise TrainerError(f"The data {Path(pattern).absolute()} does not exist.")
    folders = {path.parent for path in matches}
    root = os.path.commonpath(list(folders))
    texts = {path for folder in folders for path in folder.iterdir() if path.suffix.lower() in _TEXT_SUFFIXES}
    for path in sorted(matches | texts):
        name = path.relative_to(root).as_posix()
        if any(map(is_clutter, name.split("/"))):
            continue
        if not path.is_dir():
            yield _describe(name, str(path))
        elif "**" not in pattern:
            yield from _walk(str(path), f"{name}/")


def _expand_braces(pattern: str) -> Iterator[str]:
    """Expand WebDataset's shard-{000..099}.tar, and {a,b}. Every shard must exist."""
    if "{" not in pattern or glob.glob(pattern):  # noqa: PTH207 - a folder may have braces in its name
        yield pattern
        return
    if math.prod(abs(int(last) - int(first)) + 1 for first, last in _BRACE_RANGE.findall(pattern)) > _MOST_SHARDS:
        raise TrainerError(f"The pattern {pattern} is over the limit of {_MOST_SHARDS:,} shards.")
    try:
        shards = braceexpand(pattern, escape=False)
    except ValueError:
        raise TrainerError(f"The data {pattern} does not exist, and as a pattern it has an unpaired brace.") from None
    for shard in shards:
        if not glob.glob(shard):  # noqa: PTH207
            raise TrainerError(f"The shard {shard} does not exist.")
        yield shard


def _walk(root: str, root_prefix: str = "") -> Iterator[File]:
    """Yield the files below `root`, depth first, with `root_prefix` before their names. No folder is entered twice.

    Real folders go before links to folders, so that a link never takes a folder's name from it.
    """
    seen = set()
    # Both hold (path, prefix of the names in it). The first is a stack, and the second a queue.
    folders = [(root, root_prefix)]
    links: list[tuple[str, str]] = []
    while folders or links:
        folder, prefix = folders.pop() if folders else links.pop(0)
        try:
            status = Path(folder).stat()
            identity = (status.st_dev, status.st_ino)
            if identity in seen:
                continue
            seen.add(identity)
            names = sorted(name for name in os.listdir(folder) if not is_clutter(name))  # noqa: PTH208
        except OSError as error:
            raise_machine_fault(error, folder)
            yield File(prefix or ".", folder, "", f"cannot be listed: {error.strerror}")
            continue
        if prefix != root_prefix and "config.toml" in names and "metrics.jsonl" in names:
            continue  # a run folder, whose grids are not data
        subfolders: list[tuple[str, str]] = []
        for name in names:
            file = _describe(prefix + name, f"{folder}{os.sep}{name}")
            if file.stamp == _FOLDER:
                waiting = links if Path(file.path).is_symlink() else subfolders
                waiting.append((file.path, f"{file.name}/"))
            elif file.stamp != _SPECIAL:
                yield file
        folders += reversed(subfolders)


def _describe(name: str, path: str) -> File:
    """Return the file at `path`, stamped with its size and times, or else with its fault."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path for each of a million files would double the time
    except OSError as error:
        raise_machine_fault(error, path)
        return File(name, path, "", f"cannot be opened: {error.strerror}")
    if not stat.S_ISREG(status.st_mode):
        return File(name, path, _FOLDER if stat.S_ISDIR(status.st_mode) else _SPECIAL, "is not a regular file")
    return File(name, path, f"{status.st_size}/{status.st_mtime_ns}/{status.st_ctime_ns}")


def fetch(name: str, hf_config: str | None, cache: Path, scratch: Path | None) -> list[File]:
    """Return the files of a torchvision or Hugging Face dataset, and download them if they are not here yet.

    With a `scratch` folder, a torchvision dataset that the cache lacks goes there instead.
    """
    if name.startswith(HUB_DATASET_PREFIX):
        return _from_hugging_face(name.removeprefix(HUB_DATASET_PREFIX), hf_config)
    path = cache / "downloads" / f"{name}.npz"
    if path.exists():
        return list(list_files(str(path)))
    if scratch:
        path = scratch / path.name
    make_folder(path.parent)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _from_torchvision(name, path)
    return list(list_files(str(path)))


def _from_torchvision(name: str, path: Path) -> None:
    """Download both splits of a torchvision dataset, and save them as one .npz file at `path`."""
    import torchvision

    dataset_class = getattr(torchvision.datasets, TORCHVISION_DATASETS[name])
    arrays: dict[str, object] = {}
    for split in ("train", "test"):
        try:
            dataset = dataset_class(path.parent, train=split == "train", download=True)
        except (OSError, RuntimeError) as error:
            raise TrainerError(
                f"Cannot download {name} ({first_line(error)}). If this machine is offline, give --data a folder of "
                f"its images, or copy {path.parent} from a machine that is not."
            ) from error
        arrays[f"x_{split}"] = dataset.data
        arrays[f"y_{split}"] = dataset.targets
        arrays["classes"] = dataset.classes
    with atomic_write(path) as file:
        np.savez(file, **{key: np.asarray(array) for key, array in arrays.items()})  # type: ignore[arg-type]


def _from_hugging_face(name: str, config: str | None) -> list[File]:
    """Return the Arrow files in Hugging Face's own cache, named after their splits."""
    datasets = import_extra("datasets", "datasets")
    repository, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
    try:
        splits = datasets.load_dataset(repository, config, revision=revision or None)
    except Exception as error:  # the library has a class of its own for each cause
        if isinstance(error, ValueError) and "config" in str(error).lower():
            reason = " ".join(str(error).partition("Example of usage")[0].split())
            raise TrainerError(f"Cannot load the dataset {name}; choose with --hf-config. {reason}") from error
        hint = "; is this machine offline?" if isinstance(error, OSError) else "."
        raise TrainerError(f"Cannot load the dataset {name}{hint} {reason_for(error)}") from error
    files = []
    for split, dataset in splits.items():
        for index, cached in enumerate(dataset.cache_files):
            files += [file._replace(name=f"{split}/{index}.arrow") for file in list_files(cached["filename"])]
    return files
