"""Numbering new files after those in a folder, while other commands may be doing the same.

A command marks its numbers with an empty hidden file, and then looks again. Of two that chose the same numbers, at
least one sees the other's mark and gives way. That needs no lock, which some file systems lack.
"""

import random
import re
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ddpm_trainer.core.files import explaining_write_errors, make_folder

_MARK = re.compile(r"\.numbers-(?P<first>\d+)-(?P<end>\d+)-(?P<machine>\d+)-(?P<process>\d+)-\w+")
_LONGEST_PAUSE = 0.05  # seconds


@contextmanager
def next_numbers(folder: Path, numbered: re.Pattern[str], count: int) -> Iterator[range]:
    """Yield `count` numbers after the highest in use, which no other command takes until the block ends.

    `numbered` matches the names of the files, and its one group is their number.
    """
    make_folder(folder)
    owner = f"{_this_machine()}-{psutil.Process().pid}-{uuid.uuid4().hex}"
    while True:
        with explaining_write_errors(folder):
            first = max((used.stop for used in _in_use(folder, numbered, owner)), default=0)
        numbers = range(first, first + count)
        mark = folder / f".numbers-{numbers.start}-{numbers.stop}-{owner}"
        try:
            with explaining_write_errors(folder):
                mark.touch()
                in_use = list(_in_use(folder, numbered, owner))
            if not any(used.start < numbers.stop and numbers.start < used.stop for used in in_use):
                yield numbers
                return
        finally:
            with suppress(OSError):
                mark.unlink()
        time.sleep(random.SystemRandom().uniform(0, _LONGEST_PAUSE))  # or both might give way again and again


def _in_use(folder: Path, numbered: re.Pattern[str], owner: str) -> Iterator[range]:
    """Yield the numbers of other commands, and then those of files: a mark goes only once its files are there."""
    for path in folder.glob(".numbers-*"):
        if path.name.endswith(owner) or not (mark := _MARK.fullmatch(path.name)):
            continue
        if int(mark["machine"]) == _this_machine() and not psutil.pid_exists(int(mark["process"])):
            with suppress(OSError):  # its command was killed
                path.unlink()
        else:
            yield range(int(mark["first"]), int(mark["end"]))
    for path in folder.iterdir():
        if found := numbered.fullmatch(path.name):
            yield range(int(found[1]), int(found[1]) + 1)


def _this_machine() -> int:
    return zlib.crc32(socket.gethostname().encode())
