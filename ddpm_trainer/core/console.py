"""Lines and progress bars for the person watching."""

import os
import sys
import time
from typing import Any, TextIO

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 15
_SECONDS_BEFORE_A_BAR = 0.5
_TIME_UNITS = (("days", 86400), ("h", 3600), ("min", 60))
_LEAST_OF_A_UNIT = 1.5  # less than this is told in the next smaller unit


def say(message: str) -> None:
    """Print a line to stdout, above any progress bar."""
    _write(message, sys.stdout)


def warn(message: str) -> None:
    """Print a warning to stderr, above any progress bar."""
    _write(f"warning: {message}", sys.stderr)


def _write(message: str, stream: TextIO) -> None:
    """Print a line without ever failing. A stream that has broken is pointed at the null device."""
    encoding = stream.encoding or "utf-8"  # file names may hold bytes that no encoding prints
    line = message.encode(encoding, "backslashreplace").decode(encoding) + "\n"
    try:
        tqdm.write(line, file=stream, end="")  # in one piece, so that another thread's line cannot cut into it
        stream.flush()
    except OSError:
        # The terminal or the launcher has gone, just when there is a checkpoint to save.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def duration(seconds: float) -> str:
    """Return a length of time as text, such as "40 s" or "2.5 h"."""
    for unit, size in _TIME_UNITS:
        if seconds >= _LEAST_OF_A_UNIT * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"


def _has_room_for_a_bar() -> bool:
    """Return whether stdout is a terminal with a size. Some report none, and tqdm would then show nothing."""
    try:
        return min(os.get_terminal_size(sys.stdout.fileno())) > 1
    except (OSError, ValueError):  # a file, a pipe, or a stream in memory
        return False


class ProgressBar:
    """A live bar on a terminal, and a line now and then in a log file.

    It writes to stdout because `accelerate launch` pipes stderr, which is then never a terminal.
    """

    def __init__(self, title: str, total: int | None, unit: str, done: int = 0) -> None:
        self._live = _has_room_for_a_bar()
        self._title = title
        self._total = total
        self._done = done
        self._done_at_start = done
        self._start_time = time.monotonic()
        self._last_line_time = self._start_time
        self._bar = tqdm(
            desc=title,
            total=total,
            initial=done,
            unit=unit,
            file=sys.stdout,
            disable=not self._live,
            dynamic_ncols=True,
            delay=_SECONDS_BEFORE_A_BAR,
            bar_format="{desc} {n}/{total} |{bar}| {remaining} left{postfix}" if total else None,
        )

    def advance(self, count: int = 1, note: str = "") -> None:
        """Count `count` more units as done, and show `note` beside the count."""
        self._done += count
        if self._live:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(count)
            return
        now = time.monotonic()
        line_is_due = now - self._last_line_time > _SECONDS_BETWEEN_LINES
        if line_is_due or (note and self._done == self._total):
            self._last_line_time = now
            say(self._line(now, note))

    def _line(self, now: float, note: str) -> str:
        """Return a line for a log file: the count, the note and the time left."""
        phrases = [f"{self._title} {self._done}/{self._total or '?'}"]
        if note:
            phrases.append(note)
        if self._total:
            seconds_per_unit = (now - self._start_time) / (self._done - self._done_at_start)
            seconds_left = seconds_per_unit * (self._total - self._done)
            phrases.append(f"{duration(seconds_left)} left")
        return ", ".join(phrases)

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *_: Any) -> None:
        self._bar.close()
