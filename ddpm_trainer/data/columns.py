"""Further columns of a store: what a frozen network makes of each row, computed once and kept beside the pixels."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.core.files import explaining_write_errors
from ddpm_trainer.errors import TrainerError


class Column:
    """An array of float32 with a row of some shape for each of a store's images, or of anything else in it.

    Its file only ever grows by whole chunks, so a launch that is killed loses one chunk, and the next goes on there.
    """

    def __init__(self, folder: Path, name: str, shape: tuple[int, ...], chunk_rows: int) -> None:
        """`folder` is the store's. `name` must change with everything that the values depend on, besides the store."""
        self._path = folder / f"column-{name}"
        self.shape = shape
        self._row_bytes = np.empty(shape[1:], np.float32).nbytes
        self._chunk_rows = chunk_rows

    def rows_missing(self) -> int:
        """Return how many rows have yet to be computed."""
        written = 0
        with suppress(OSError):
            written = self._path.stat().st_size // self._row_bytes
        count = self.shape[0]
        return 0 if written >= count else count - written // self._chunk_rows * self._chunk_rows

    def open(self, compute: Callable[[range], np.ndarray], title: str) -> np.ndarray:
        """Return the array, mapped read-only. `compute` gives any chunk of rows that is missing.

        Of the processes that start together, the first computes and the rest find it done.
        """
        if self.rows_missing():
            with explaining_write_errors(self._path), FileLock(f"{self._path}.lock"):
                self._complete(compute, title)
        return np.asarray(np.memmap(self._path, np.float32, "r", shape=self.shape))

    def _complete(self, compute: Callable[[range], np.ndarray], title: str) -> None:
        count = self.shape[0]
        done = count - self.rows_missing()
        self._check_free_space(count - done)
        with self._path.open("ab") as file, ProgressBar(title, count, "image", done) as bar:
            file.truncate(done * self._row_bytes)
            for first in range(done, count, self._chunk_rows):
                rows = range(first, min(count, first + self._chunk_rows))
                file.write(compute(rows).astype(np.float32).tobytes())
                file.flush()
                os.fsync(file.fileno())
                bar.advance(len(rows))

    def _check_free_space(self, rows: int) -> None:
        needed, free = rows * self._row_bytes, shutil.disk_usage(self._path.parent).free
        if needed > free:
            raise TrainerError(
                f"The cache needs {needed / 1e9:.3g} GB more, and {self._path.parent.parent} has {free / 1e9:.3g} GB "
                "free. Choose another --cache-dir."
            )
