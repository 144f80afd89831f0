"""Writing where the user says, without destroying what is there.

A command calls `refuse_to_replace` before its work, and `write_output` for each file. The second holds by itself, for a
file that has appeared in between.

New files are numbered after those in a folder. A command marks its numbers with an empty hidden file, and then looks
again. Of two that chose the same numbers, at least one sees the other's mark and gives way. That needs no lock, which
some file systems lack.
"""

import os
import random
import re
import socket
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import BinaryIO

import psutil

from ddpm_trainer.core.files import PARTIAL_SUFFIX, explaining_write_errors, make_folder, replace
from ddpm_trainer.errors import TrainerError

Save = Callable[[BinaryIO], object]
"""Writes an output's content to an open file."""

_MARK = re.compile(r"\.numbers-(?P<first>\d+)-(?P<end>\d+)-(?P<machine>\d+)-(?P<process>\d+)-\w+")
_LONGEST_PAUSE = 0.05  # seconds


class NameTaken(TrainerError):
    """An output would replace a file, and nobody has asked for that."""

    def __init__(self, path: Path, others: int = 0) -> None:
        which, them = (f"{path} and {others:,} more exist", "them") if others else (f"{path} exists", "it")
        super().__init__(f"{which} already. Choose another place, or give --overwrite to replace {them}.")


def refuse_to_replace(outputs: Iterable[Path], *, overwrite: bool, inputs: Iterable[str | Path] = ()) -> None:
    """Refuse outputs that exist. With `overwrite`, refuse only folders, and the command's own `inputs` by any name."""
    taken = [path for path in outputs if os.path.lexists(path)]
    if not taken:
        return
    read = {_identity(Path(path)) for path in inputs} - {None}
    for path in taken:
        if path.is_dir():
            raise TrainerError(f"{path} is a folder, which not even --overwrite replaces. Choose another place.")
        if _identity(path) in read:
            raise TrainerError(f"{path} is an input, which not even --overwrite replaces. Choose another place.")
    if not overwrite:
        raise NameTaken(taken[0], len(taken) - 1)


def write_output(path: Path, save: Save, *, overwrite: bool) -> None:
    """Write a file and any missing folders. It appears whole or not at all, and over another only with `overwrite`."""
    make_folder(path.parent)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")  # its own name may leave no room for a suffix
    try:
        with explaining_write_errors(path):
            with partial.open("wb") as file:
                save(file)
            (replace if overwrite else _give_free_name)(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_beside(path: Path, mark: str, save: Save, *, overwrite: bool) -> Path:
    """Write to `path`, or where that is taken to <stem>-<mark>, then <stem>-<mark>-2 and so on. Return which."""
    marks = chain([mark], (f"{mark}-{number}" for number in count(2)))
    free = path
    while True:
        if overwrite or not os.path.lexists(free):
            with suppress(NameTaken):
                write_output(free, save, overwrite=overwrite)
                return free
        free = path.with_stem(f"{path.stem}-{next(marks)}")


def _give_free_name(partial: Path, path: Path) -> None:
    """Name a file. A link fails if the name is taken, even by a command that runs at the same moment."""
    try:
        path.hardlink_to(partial)
    except OSError:
        if os.path.lexists(path):
            raise NameTaken(path) from None
        replace(partial, path)  # this file system has no hard links


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


@contextmanager
def next_numbers(folder: Path, numbered: re.Pattern[str], count: int, within: Sequence[str] = ()) -> Iterator[range]:
    """Yield `count` numbers after the highest in use, which no other command takes until the block ends.

    `numbered` matches the names of the files, and its one group is their number. The files of any subfolders
    that are named in `within` count too.
    """
    make_folder(folder)
    owner = f"{_this_machine()}-{psutil.Process().pid}-{uuid.uuid4().hex}"
    while True:
        with explaining_write_errors(folder):
            first = max((used.stop for used in _in_use(folder, numbered, owner, within)), default=0)
        numbers = range(first, first + count)
        mark = folder / f".numbers-{numbers.start}-{numbers.stop}-{owner}"
        try:
            with explaining_write_errors(folder):
                mark.touch()
                in_use = list(_in_use(folder, numbered, owner, within))
            if not any(used.start < numbers.stop and numbers.start < used.stop for used in in_use):
                yield numbers
                return
        finally:
            with suppress(OSError):
                mark.unlink()
        time.sleep(random.SystemRandom().uniform(0, _LONGEST_PAUSE))  # or both might give way again and again


def _in_use(folder: Path, numbered: re.Pattern[str], owner: str, within: Sequence[str]) -> Iterator[range]:
    """Yield the numbers of other commands, and then those of files: a mark goes only once its files are there."""
    for path in folder.glob(".numbers-*"):
        if path.name.endswith(owner) or not (mark := _MARK.fullmatch(path.name)):
            continue
        if int(mark["machine"]) == _this_machine() and not psutil.pid_exists(int(mark["process"])):
            with suppress(OSError):  # its command was killed
                path.unlink()
        else:
            yield range(int(mark["first"]), int(mark["end"]))
    for path in chain(folder.iterdir(), *((folder / name).glob("*") for name in within)):
        if found := numbered.fullmatch(path.name):
            yield range(int(found[1]), int(found[1]) + 1)


def _this_machine() -> int:
    return zlib.crc32(socket.gethostname().encode())
