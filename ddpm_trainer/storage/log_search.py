"""Finding rows in metrics.jsonl from its end, without parsing the others."""

import json
from contextlib import suppress
from mmap import ACCESS_READ, mmap
from pathlib import Path

from ddpm_trainer.storage.metrics_log import Row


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

    def _row_at(self, position: int) -> Row:
        """Return the row of the line that holds a position. It is empty at -1, and if the line is torn."""
        begin, end = self._content.rfind(b"\n", 0, position) + 1, self._content.find(b"\n", position)
        with suppress(ValueError, TypeError, KeyError):
            if position >= 0 and isinstance((row := json.loads(self._content[begin:end]))["step"], int):
                return row
        return {}
