"""Further columns of a store: what a frozen network makes of each row, computed once and kept beside the pixels."""

import hashlib
import math
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock

from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.core.files import explaining_write_errors
from ddpm_trainer.data.private_cache import check_free_space
from ddpm_trainer.data.store import map_file

_SLOT = 8  # bytes
_BACKDATED = 4 * 10**9  # nanoseconds: more than a tick of any file system's clock, so that a later write shows


class Column:
    """An array of float32 with a row of some shape for each of a store's images, or of anything else in it.

    It is written chunk by chunk, and only chunks that are missing or damaged are computed. So a launch that is killed
    loses one. A file beside it has a slot for the time of the finished column, and then one for each chunk's checksum.
    A column that still has that time is not read to be checked.
    """

    def __init__(self, folder: Path, name: str, shape: tuple[int, ...], chunk_rows: int) -> None:
        """`folder` is the store's. `name` must change with everything that the values depend on, besides the store."""
        self._path = folder / f"column-{name}"
        self._checksums = folder / f"checksums-{name}"
        self.shape = shape
        self._row_bytes = np.empty(shape[1:], np.float32).nbytes
        self._size = shape[0] * self._row_bytes
        self._chunk_rows = chunk_rows
        self._checked: tuple[object, list[range]] = (None, [])
        """The state of the files at the last check, and the chunks that it found wanting."""

    def rows_missing(self) -> int:
        """Return how many rows have yet to be computed."""
        return sum(map(len, self._chunks_missing()))

    def open(self, compute: Callable[[range], np.ndarray], title: str | None) -> np.ndarray:
        """Return the array, mapped read-only. `compute` gives any chunk of rows that is missing.

        Without a `title` there is no progress bar. Of the processes that start together, the first computes and the
        rest find it done.
        """
        if self.rows_missing():
            with explaining_write_errors(self._path), FileLock(f"{self._path}.lock"):
                if chunks := self._chunks_missing():
                    self._complete(chunks, compute, title)
        return map_file(self._path, np.float32)[: math.prod(self.shape)].reshape(self.shape)

    def _chunks(self) -> list[range]:
        count = self.shape[0]
        return [range(first, min(count, first + self._chunk_rows)) for first in range(0, count, self._chunk_rows)]

    def _slot_of(self, rows: range) -> int:
        return _SLOT * (1 + rows.start // self._chunk_rows)

    def _chunks_missing(self) -> list[range]:
        with suppress(OSError), self._path.open("rb") as file:
            noted, status = self._checksums.read_bytes(), os.fstat(file.fileno())
            if status.st_size == self._size and noted[:_SLOT] == _time_of(status):
                return []
            state = (noted, status.st_size, status.st_mtime_ns)
            if state != self._checked[0]:
                self._checked = state, [rows for rows in self._chunks() if not self._is_sound(rows, file, noted)]
            return self._checked[1]
        return self._chunks()

    def _is_sound(self, rows: range, file: BinaryIO, noted: bytes) -> bool:
        slot, size = self._slot_of(rows), len(rows) * self._row_bytes
        file.seek(rows.start * self._row_bytes)
        content = file.read(size)
        return len(content) == size and noted[slot : slot + _SLOT] == _checksum_of(content)

    def _complete(self, chunks: list[range], compute: Callable[[range], np.ndarray], title: str | None) -> None:
        count = self.shape[0]
        done = count - sum(map(len, chunks))
        with (
            _open_to_change(self._path) as file,
            _open_to_change(self._checksums) as checksums,
            ProgressBar(title, count, "image", done) if title else nullcontext() as bar,
        ):
            check_free_space(self._path.parent, self._size - self._path.stat().st_size)
            _write_at(checksums, 0, bytes(_SLOT))
            for rows in chunks:
                content = compute(rows).astype(np.float32).tobytes()
                _write_at(file, rows.start * self._row_bytes, content)
                _write_at(checksums, self._slot_of(rows), _checksum_of(content))
                if bar:
                    bar.advance(len(rows))
            with suppress(OSError):  # not every file system lets a time be set
                earlier = self._path.stat().st_mtime_ns - _BACKDATED
                os.utime(self._path, ns=(earlier, earlier))
            _write_at(checksums, 0, _time_of(self._path.stat()))


def _open_to_change(path: Path) -> BinaryIO:
    """Open a file without emptying it, since another run may have it mapped."""
    path.touch()
    return path.open("r+b")


def _write_at(file: BinaryIO, position: int, content: bytes) -> None:
    file.seek(position)
    file.write(content)
    file.flush()
    os.fsync(file.fileno())


def _checksum_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:_SLOT]


def _time_of(status: os.stat_result) -> bytes:
    return status.st_mtime_ns.to_bytes(_SLOT, signed=True)
