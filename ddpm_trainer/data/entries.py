"""The types that every kind of source comes down to: containers of entries, findings about them, and faults.

A skipped file stays skipped in the cache, and changes what a run trains on. So only the file itself may be the reason,
and never a passing trouble of the machine.
"""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ddpm_trainer.errors import TrainerError, first_line

IMAGE_SUFFIXES = frozenset(
    [
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".mpo",
        ".png",
        ".apng",
        ".webp",
        ".avif",
        ".gif",
        ".bmp",
        ".tif",
        ".tiff",
        ".heic",
        ".heif",
        ".hif",
        ".jp2",
        ".j2k",
        ".ppm",
        ".pgm",
        ".pbm",
        ".pnm",
        ".tga",
        ".ico",
        ".psd",
        ".qoi",
        ".pcx",
        ".dds",
    ]
)
# Most raw files begin like a TIFF, and would be read as their thumbnail.
UNSUPPORTED_SUFFIXES = frozenset(
    [".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2", ".jxl", ".svg", ".eps", ".exr", ".hdr", ".xcf"]
)

# A damaged header can lead to a seek that is invalid or too far.
_OF_THE_FILE = {
    *(errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG),
    *(errno.ENXIO, errno.EILSEQ, errno.EINVAL, errno.EOVERFLOW, errno.EFBIG),
}
_SIGNS_OF_NO_MEMORY = ("out of memory", "memory allocation", "can't allocate memory")  # of the codecs, and of torch


class Unusable(Exception):
    """The reason why one file is skipped."""


class NotDecoded(Unusable):
    """In place of the content of an image that a dry run only counts."""


class Extent(NamedTuple):
    """The lowest and the highest of some values that are not bytes."""

    kind: str
    """What they are, such as "float" or "16-bit". A data set has one range for each kind."""
    low: float
    high: float
    bits: int | None
    """The depth that their file declares, if it does."""


class Entry(NamedTuple):
    """One file or row that may be an image, not yet decoded, with its label and caption."""

    name: str
    content: Path | bytes | np.ndarray | Unusable
    """A file, its bytes, [height, width, channels] of any type, or the reason why it cannot be read."""
    label: str | None = None
    caption: str = ""
    held_out: bool = False
    expected: bool = True
    """Whether it claims to be an image. If not, it is no fault that it is none."""
    input_name: str | None = None
    """The file that a table names as its input. None stands for its own name, as when one row holds both."""
    frame: tuple[int, int] | None = None
    """A height and width to stretch it to before it is cut, which an input takes from its image."""
    group: str = ""
    """Its cell in the column of --group-by."""
    ends: tuple[float, float] = (0, 255)
    """The values of black and white in an array."""


@dataclass
class Container:
    """The entries of one archive, array or table, or of a folder's loose files."""

    count: int
    entries: Callable[[], Iterator[Entry]]
    """Reads them from the start, each time that it is called."""
    class_order: Sequence[str] = ()
    """The names of the classes in the source's own order, if it has one."""
    name: str = ""
    extent: Extent | None = None
    """Of an array whose range is yet to be settled."""

    def with_each(self, change: Callable[[int, Entry], Entry]) -> "Container":
        """Return this container with each entry changed as it is read. `change` also gets the entry's place."""
        return replace(self, entries=lambda: starmap(change, enumerate(self.entries())))


_Tallies = dict[tuple[str, str], tuple[int, str]]
"""A count and the first example, by what is counted and the advice about it."""
_Snapshot = tuple[int, int, _Tallies, dict[str, Any]]


@dataclass
class Findings:
    """What there is to tell the user about the data, gathered while reading it."""

    skipped: list[tuple[str, str]] = field(default_factory=list)
    """Names and reasons. These are faults, which --strict refuses."""
    ignored: list[str] = field(default_factory=list)
    """Files that are not images and do not claim to be."""
    notes: list[str] = field(default_factory=list)
    """What was guessed or passed over, each with the flag that overrules it."""
    splits: set[str] = field(default_factory=set)
    """The names of the splits that have been met."""
    detected: dict[str, Any] = field(default_factory=dict)
    """What was chosen, by the keys of `Detected`."""
    _tallies: _Tallies = field(default_factory=dict)

    def detect(self, **choices: object) -> None:
        """Note the choices that were made. One that differs between files becomes None: no setting can say it."""
        for key, value in choices.items():
            if value is not None:
                self.detected[key] = value if self.detected.get(key, value) == value else None

    def tally(self, what: str, example: str, advice: str = "") -> None:
        """Count one more case for the note "<count> <what>, such as <the first example>. <advice>"."""
        count, first = self._tallies.get((what, advice), (0, example))
        self._tallies[what, advice] = count + 1, first

    def snapshot(self) -> _Snapshot:
        """Return what `restore` needs to forget all the files that are found from now on."""
        return len(self.skipped), len(self.ignored), dict(self._tallies), dict(self.detected)

    def restore(self, snapshot: _Snapshot) -> None:
        skipped, ignored, self._tallies, self.detected = snapshot
        del self.skipped[skipped:], self.ignored[ignored:]

    def summary(self) -> dict[str, Any]:
        """Return what a store keeps, with the tallies as notes, and with nothing twice."""
        tallied = [
            f"{count:,} {what}, such as {example}. {advice}".strip()
            for (what, advice), (count, example) in self._tallies.items()
        ]
        notes = list(dict.fromkeys(self.notes + tallied))
        skipped = list(dict.fromkeys(self.skipped))
        return {"skipped": skipped, "ignored": self.ignored, "notes": notes, "detected": self.detected}


def count_entries(containers: Sequence[Container]) -> int:
    return sum(container.count for container in containers)


def all_entries(containers: Sequence[Container]) -> Iterator[Entry]:
    for container in containers:
        yield from container.entries()


def suffix_of(name: str) -> str:
    """Return the last suffix in lower case, with its dot, or "" if there is none."""
    _, dot, suffix = name.rpartition(".")
    return f".{suffix.lower()}" if dot and "/" not in suffix else ""


class MachineFault(TrainerError):
    """A file could not be read just now, through no fault of its own."""


def raise_machine_fault(error: BaseException, name: object) -> None:
    """Raise a `MachineFault` if the machine caused this error in reading `name`. Call it before blaming the file."""
    cause: BaseException | None = error
    while cause:  # libraries answer an OSError with an error of their own
        if isinstance(cause, MachineFault):
            raise cause from None
        if _is_lack_of_memory(cause):
            raise MachineFault(
                f"Out of memory at {name}. Free some memory and run the same command again, or move that away."
            ) from error
        if isinstance(cause, OSError) and cause.errno is not None and cause.errno not in _OF_THE_FILE:
            raise MachineFault(
                f"Cannot read {name}: {cause.strerror}. Mend that and run the same command again, or move that away."
            ) from error
        cause = cause.__cause__ or cause.__context__


@contextmanager
def explaining_machine_faults(name: object) -> Iterator[None]:
    """Turn the machine's troubles inside the block into a `MachineFault`, and let all other errors pass."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        raise_machine_fault(error, name)
        raise


@contextmanager
def blaming_the_file(name: object, reason: str, errors: tuple[type[Exception], ...] = (OSError,)) -> Iterator[None]:
    """Turn these errors inside the block into an `Unusable` with that reason, unless the machine has caused them."""
    try:
        yield
    except errors as error:
        raise_machine_fault(error, name)
        raise Unusable(f"{reason}: {getattr(error, 'strerror', None) or first_line(error)}") from error


def _is_lack_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _SIGNS_OF_NO_MEMORY)
