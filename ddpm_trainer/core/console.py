"""Lines and progress bars for the person watching."""

import os
import sys
import time
from typing import Any, TextIO

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 15


def say(message: str) -> None:
    _write(message, sys.stdout)


def warn(message: str) -> None:
    _write(f"warning: {message}", sys.stderr)


def _write(message: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"  # file names may hold bytes that no encoding prints
    try:
        tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()
    except OSError:
        # The terminal or the launcher has gone, just when there is a checkpoint to save.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"


class ProgressBar:
    """A live bar on a terminal, and a line now and then in a log file.

    It writes to stdout because `accelerate launch` pipes stderr, which is then never a terminal.
    """

    def __init__(self, title: str, total: int | None, unit: str, done: int = 0) -> None:
        self._live = sys.stdout.isatty()
        self._title, self._total, self._unit, self._first, self._done = title, total, unit, done, done
        self._began = self._last_line = time.monotonic()
        self._bar = tqdm(
            desc=title,
            total=total,
            initial=done,
            unit=unit,
            file=sys.stdout,
            disable=not self._live,
            dynamic_ncols=True,
            delay=0.5,
            bar_format="{desc} {n}/{total} |{bar}| {remaining} left{postfix}" if total else None,
        )

    def advance(self, count: int = 1, note: str = "") -> None:
        self._done += count
        now = time.monotonic()
        if self._live:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(count)
        elif now - self._last_line > _SECONDS_BETWEEN_LINES or (note and self._done == self._total):
            self._last_line = now
            parts = [f"{self._title} {self._done}/{self._total or '?'}", note]
            if self._total:
                left = (now - self._began) / (self._done - self._first) * (self._total - self._done)
                parts.append(f"{duration(left)} left")
            say(", ".join(filter(None, parts)))

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *_: Any) -> None:
        self._bar.close()
