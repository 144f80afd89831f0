"""Signals that ask a run to stop. A handler only takes note, and the loop acts between steps."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import FrameType
from typing import Any

import psutil

from ddpm_trainer.core.process import under_launcher

_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGBREAK")  # the last is Ctrl-Break, under Windows
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

# One Ctrl-C can arrive as two signals, so only one that comes much later means "do not wait for the save".
_SECONDS_OF_PATIENCE = 10


class StopSignals:
    """Listens for SIGTERM, Ctrl-C and the like, inside a `with` block."""

    def __init__(self) -> None:
        self._number = 0
        self._first_heard = 0.0
        self._launcher = os.getppid() if under_launcher() else None
        self._previous: dict[int, Any] = {}

    @property
    def received(self) -> int:
        """The first signal's number, or 0. A launcher that dies sends none, and counts as SIGTERM."""
        return self._number or (int(signal.SIGTERM) if self._is_orphaned() else 0)

    def _is_orphaned(self) -> bool:
        # Under Windows a process keeps the number of its dead parent.
        return self._launcher is not None and (os.getppid() != self._launcher or not psutil.pid_exists(self._launcher))

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self._number:
            self._number = number
            self._first_heard = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._first_heard > _SECONDS_OF_PATIENCE:
            raise KeyboardInterrupt

    def __enter__(self) -> "StopSignals":
        _listening().value = True
        for number in _SIGNALS:
            under_nohup = number == getattr(signal, "SIGHUP", None) and signal.getsignal(number) == signal.SIG_IGN
            with suppress(ValueError):  # only the main thread may set handlers
                if not under_nohup:
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: Any) -> None:
        _listening().value = False
        while self._previous:
            signal.signal(*self._previous.popitem())


def shielded(own_start: Callable[[int], None] | None) -> Callable[[int], None]:
    """Return a worker_init_fn that keeps a DataLoader's worker alive through a signal to the whole group.

    Ignoring SIGTERM for good would hang the exit, because that is also how the parent ends its workers.
    """
    return partial(_start_worker, _listening(), own_start)


def _start_worker(listening: Any, own_start: Callable[[int], None] | None, worker: int) -> None:
    for number in _SIGNALS:
        signal.signal(number, lambda *_: listening.value or os._exit(0))
    if own_start:
        own_start(worker)


@cache
def _listening() -> Any:
    """Return a flag, shared with the workers, of whether the loop is there to act on a signal."""
    return multiprocessing.RawValue("b", 0)
