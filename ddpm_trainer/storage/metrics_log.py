"""metrics.jsonl: one row per step. It holds no times, so two runs of one command write the same bytes."""

import json
import math
import os
import shutil
from collections.abc import Callable
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

from ddpm_trainer.core.files import atomic_write, explaining_write_errors

Row = dict[str, Any]


def with_nulls(row: Row) -> Row:
    """Return the row with None for each number that is not finite, which JSON cannot hold."""
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}


class MetricsLog:
    """Appends rows to the log, inside a `with` block."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __enter__(self) -> "MetricsLog":
        with explaining_write_errors(self._path):
            self._file = self._path.open("ab", buffering=0)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write(self, row: Row) -> None:
        line = json.dumps(row).encode() + b"\n"
        with explaining_write_errors(self._path):
            while line:  # a filling disk takes part of a line before it refuses the rest
                line = line[self._file.write(line) :]

    def sync(self) -> None:
        """Wait until every row so far is on the disk."""
        with explaining_write_errors(self._path):
            os.fsync(self._file.fileno())


def cut_after(path: Path, step: int, destination: Callable[[], Path]) -> None:
    """Move the rows past `step`, and any torn one, to a file in `destination()`. Reads only those rows."""
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("r+b") as file:
        with mmap(file.fileno(), 0, access=ACCESS_READ) as content:
            size = end = len(content)
            while end:
                begin = content.rfind(b"\n", 0, end - 1) + 1
                if _step_of(content[begin:end]) <= step:
                    break
                end = begin
        if end < size:
            with atomic_write(destination() / path.name) as tail:
                file.seek(end)
                shutil.copyfileobj(file, tail)
            file.truncate(end)
            os.fsync(file.fileno())


def _step_of(line: bytes) -> float:
    """Return a row's step. A torn or unreadable row counts as later than any."""
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
