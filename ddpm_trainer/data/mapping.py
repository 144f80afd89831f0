"""Mapping a cache file, so that one which is cut short in mid-run gives an error.

Reading a map past the end of its file kills the process with SIGBUS, which Python cannot catch.
"""

from contextlib import suppress
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

import numpy as np

from ddpm_trainer.errors import TrainerError


def map_file(path: Path, dtype: type) -> np.ndarray:
    """Map a file read-only as a flat array."""
    if not path.stat().st_size:  # an empty file cannot be mapped
        return np.empty(0, dtype)
    with path.open("rb") as file:
        content = mmap(file.fileno(), 0, access=ACCESS_READ)
    array = np.frombuffer(content, dtype, len(content) // np.dtype(dtype).itemsize).view(_Mapped)
    array.source = path, content
    return array


class _Mapped(np.ndarray):
    """An array that looks at its file's size whenever it is indexed. So do its views; copies are plain arrays."""

    source: tuple[Path, mmap] | None

    def __array_finalize__(self, parent: Any) -> None:
        self.source = getattr(parent, "source", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:  # noqa: FBT001, FBT002
        return np.asarray(array) if array.ndim else array[()]

    def __getitem__(self, key: Any) -> Any:
        if self.source:
            _refuse_if_cut(*self.source)
        part = super().__getitem__(key)
        return np.asarray(part) if isinstance(part, _Mapped) and not np.may_share_memory(part, self) else part


def _refuse_if_cut(path: Path, content: mmap) -> None:
    with suppress(OSError):  # as when another machine has deleted it from a network disk
        if content.size() >= len(content):
            return
    raise TrainerError(
        f"The cache file {path} was cut short while in use. The same command builds it again and goes on."
    )
