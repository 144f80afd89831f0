"""metrics.jsonl, a row for each step: appending to it, cutting it back, and finding rows without reading it all."""

import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice, pairwise
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

from ddpm_trainer.core.files import atomic_write, explaining_write_errors

Row = dict[str, Any]

_LINE_END = re.compile(rb"\n")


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


class LogSearch:
    """A log that is open for reading, inside a `with` block. A missing one has no rows."""

    def __init__(self, path: Path) -> None:
        self._content: bytes | mmap = b""
        with suppress(OSError, ValueError), path.open("rb") as file:  # an empty file cannot be mapped
            self._content = mmap(file.fileno(), 0, access=ACCESS_READ)

    def __enter__(self) -> "LogSearch":
        return self

    def __exit__(self, *_: object) -> None:
        if isinstance(self._content, mmap):
            self._content.close()

    def last_rows(self, count: int) -> list[Row]:
        rows: list[Row] = []
        end = len(self._content)
        while len(rows) < count and (end := self._content.rfind(b"\n", 0, end)) >= 0:
            rows.append(self._row_at(end))
        return [row for row in rows if row]

    def last_validated(self) -> Row:
        return self._row_at(self._content.rfind(b'"val/'))

    def row_of(self, step: int) -> Row:
        return self._row_at(self._content.rfind(b'{"step": %d,' % step))

    def validated(self) -> list[Row]:
        """Return every row that has a "val/" key, without parsing the others."""
        return self._rows_at(re.finditer(rb'"val/.*', self._content))

    def stretches(self, count: int, most: int) -> list[list[Row]]:
        """Cut the log into equal stretches of bytes, and return the first `most` rows of each that has any."""
        size = len(self._content)
        starts = sorted({self._content.rfind(b"\n", 0, size * part // count) + 1 for part in range(count)})
        stretches = (islice(_LINE_END.finditer(self._content, *ends), most) for ends in pairwise([*starts, size]))
        return list(filter(None, map(self._rows_at, stretches)))

    def _rows_at(self, matches: Iterable[re.Match[bytes]]) -> list[Row]:
        return [row for match in matches if (row := self._row_at(match.start()))]

    def _row_at(self, position: int) -> Row:
        """Return the row of the line that holds a position. It is empty at -1, and if the line is torn or not ours."""
        begin, end = self._content.rfind(b"\n", 0, position) + 1, self._content.find(b"\n", position)
        with suppress(ValueError, TypeError, KeyError):
            if position >= 0 and isinstance((row := json.loads(self._content[begin:end]))["step"], int):
                return {key: value for key, value in row.items() if isinstance(value, int | float | None)}
        return {}
