"""Requests to stop. A handler only takes note; the loop acts between steps, when all processes have agreed."""

import os
import signal
import threading
import time
from contextlib import suppress
from types import FrameType
from typing import Any

from ddpm_trainer.training.cluster import under_launcher

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]

# One Ctrl-C can arrive as two signals, so only one that comes much later means "do not wait for the save".
_SECONDS_OF_PATIENCE = 10


class StopSignals:
    def __init__(self) -> None:
        self._number, self._first_heard = 0, 0.0
        self._launcher = os.getppid() if under_launcher() else None
        self._previous: dict[int, Any] = {}

    @property
    def received(self) -> int:
        """The first signal's number, or 0. A launcher that dies sends none, and counts as SIGTERM."""
        orphaned = self._launcher is not None and os.getppid() != self._launcher
        return self._number or (int(signal.SIGTERM) if orphaned else 0)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self._number:
            self._number, self._first_heard = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._first_heard > _SECONDS_OF_PATIENCE:
            raise KeyboardInterrupt

    def __enter__(self) -> "StopSignals":
        self._number = 0
        for number in _SIGNALS:
            under_nohup = number == getattr(signal, "SIGHUP", None) and signal.getsignal(number) == signal.SIG_IGN
            with suppress(ValueError):  # only the main thread may set handlers
                if not under_nohup:
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: Any) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())


def shield_worker() -> None:
    """Keep a DataLoader worker alive through a signal to the whole group, so that the step can finish.

    Ignoring SIGTERM would hang the exit, because that is also how the parent ends its workers.
    """
    if not hasattr(signal, "sigwaitinfo"):
        return
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)

    def exit_when_the_parent_asks() -> None:
        while signal.sigwaitinfo(_SIGNALS).si_pid != parent:
            pass
        os._exit(0)

    threading.Thread(target=exit_when_the_parent_asks, daemon=True).start()
