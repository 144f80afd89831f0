"""Why a launch may end early: a signal, the time limit, or a program's request."""

import math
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
from ddpm_trainer.training.checkpointer import Checkpointer
from ddpm_trainer.training.decision import StopFlags
from ddpm_trainer.training.run import Run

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


class Stops:
    """Gathers those requests into flags. The time of --stop-after-minutes runs from when this is made."""

    def __init__(
        self, run: Run, signals: StopSignals, checkpointer: Checkpointer, pause_requested: Callable[[], bool]
    ) -> None:
        self._distributed = run.distributed
        self._signals = signals
        self._checkpointer = checkpointer
        self._pause_requested = pause_requested
        self._deadline = time.monotonic() + 60 * (run.config.launch.stop_after_minutes or math.inf)

    def local_flags(self) -> StopFlags:
        """Return what this process asks for."""
        return StopFlags(
            signal=self._signals.received,
            pause=self._pause_requested() or time.monotonic() > self._deadline,
            save=self._distributed.is_main and self._checkpointer.is_due,
        )

    def poll_after_outputs(self, *, after_save: bool) -> StopFlags:
        """Return the flags of all processes once more, where that costs no waiting, and otherwise none.

        A request that came during a step's outputs then need not wait for a whole further step. Asking is free for a
        single process, and for several that have just waited for a save. Any others see it after the next step.
        """
        if self._distributed.size > 1 and not after_save:
            return StopFlags()
        return StopFlags.reduce_max(self._distributed.gather(self.local_flags()))
