"""Listing files: following links without looping, and passing over clutter."""

import glob
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ddpm_trainer.errors import TrainerError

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


class File(NamedTuple):
    name: str
    """Relative, with forward slashes."""
    path: str
    stamp: str
    """Changes whenever the content can have."""
    fault: str = ""


def is_clutter(part: str) -> bool:
    return part.startswith(".") or part.lower() in _CLUTTER


def list_files(location: str) -> Iterator[File]:
    """The files of a folder, a single file, or those that match a pattern, in an order that never varies."""
    if Path(location).is_dir():
        yield from _walk(location)
    elif Path(location).exists():
        yield _describe(Path(location).name, location)
    elif paths := sorted({path for each in _expand(location) for path in glob.glob(each, recursive=True)}):  # noqa: PTH207
        root = os.path.commonpath([Path(path).parent for path in paths])
        texts = (each for folder in {Path(path).parent for path in paths} for each in folder.iterdir())
        for path in sorted({*map(Path, paths), *(each for each in texts if each.suffix.lower() in _TEXT_SUFFIXES)}):
            name = path.relative_to(root).as_posix()
            if any(map(is_clutter, name.split("/"))):
                continue
            if not path.is_dir():
                yield _describe(name, str(path))
            elif "**" not in location:
                yield from _walk(str(path), f"{name}/")
    else:
        raise TrainerError(f"The data {Path(location).absolute()} does not exist.")


def _expand(pattern: str) -> list[str]:
    """WebDataset's shard-{000..099}.tar."""
    if not (match := re.search(r"\{(\d{1,7})\.\.(\d{1,7})\}", pattern)):
        return [pattern]
    numbers = (str(number).zfill(len(match[1])) for number in range(int(match[1]), int(match[2]) + 1))
    expanded = [each for number in numbers for each in _expand(pattern.replace(match[0], number, 1))]
    for path in (each for each in expanded if not glob.glob(each)):  # noqa: PTH207
        raise TrainerError(f"The shard {path} does not exist.")
    return expanded


def _walk(root: str, prefix: str = "") -> Iterator[File]:
    """Real folders go before links to folders, so that a link never takes a folder's name from it."""
    seen, folders = set(), [(root, prefix)]
    links: list[tuple[str, str]] = []
    while folders or links:
        folder, within = folders.pop() if folders else links.pop(0)
        try:
            status = Path(folder).stat()
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            names = sorted(name for name in os.listdir(folder) if not is_clutter(name))  # noqa: PTH208
        except OSError as error:
            yield File(within or ".", folder, "", f"cannot be listed: {error.strerror}")
            continue
        if within != prefix and "config.toml" in names and "metrics.jsonl" in names:
            continue  # a run folder, whose grids are not data
        subfolders: list[tuple[str, str]] = []
        for name in names:
            file = _describe(within + name, f"{folder}{os.sep}{name}")
            if file.stamp == "folder":
                (links if Path(file.path).is_symlink() else subfolders).append((file.path, f"{file.name}/"))
            elif file.stamp != "special":
                yield file
        folders += reversed(subfolders)


def _describe(name: str, path: str) -> File:
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path for each of a million files would double the time
    except OSError as error:
        return File(name, path, "", f"cannot be opened: {error.strerror}")
    if not stat.S_ISREG(status.st_mode):
        return File(name, path, "folder" if stat.S_ISDIR(status.st_mode) else "special", "is not a regular file")
    return File(name, path, f"{status.st_size}/{status.st_mtime_ns}/{status.st_ctime_ns}")
