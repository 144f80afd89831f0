"""A process that runs the parts. It is replaced after any failure, since one error can leave CUDA unusable."""

import multiprocessing
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Self

import psutil

from benchmarks.common import Row
from benchmarks.gpu.trial import Part, Trial
from ddpm_trainer.errors import first_line

_SECONDS_TO_LEAVE = 5


class Worker:
    """The parent's end. The process starts when it is first needed."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._process: Any = None

    def started(self) -> Self:
        """Start the process, unless it is running."""
        if self._process is None:
            self._pipe, other_end = multiprocessing.Pipe()
            self._process = self._trial.processes.Process(target=_serve, args=(self._trial, other_end))
            self._process.start()
            other_end.close()
        return self

    def run(self, part: Part, seconds: float, limit: float) -> Iterator[Row]:
        """Yield a part's rows as they come. It is told to take `seconds`, and is killed after `limit`."""
        end = time.monotonic() + limit
        self.started()
        row: Row | None = {}
        try:
            self._pipe.send((part, seconds))
            while row is not None and "failed" not in row:
                is_ready = self._pipe.poll(max(0, end - time.monotonic()))
                row = self._pipe.recv() if is_ready else {"failed": f"it was ended after {limit:.0f} s"}
                if row is not None:
                    yield row
        except (EOFError, OSError):
            yield {"failed": "its process died; see log.txt"}
        if row is not None:
            self._end_process()

    def _end_process(self) -> None:
        if self._process is not None:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            self._process.kill()
            self._process.join()
            self._process = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            with suppress(OSError):
                self._pipe.send(None)
            self._process.join(_SECONDS_TO_LEAVE)
        self._end_process()


def _serve(trial: Trial, pipe: Connection) -> None:
    """Run each part that is sent, and send back its rows and then None. All that is printed goes to log.txt."""
    with (trial.out / "log.txt").open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    multiprocessing.set_start_method(None, force=True)  # so that a peer's loader starts its workers as it usually does
    for part, seconds in iter(pipe.recv, None):
        print(f"\n== {part.name}", flush=True)
        try:
            with trial.on_its_device():
                for row in part.work(trial, seconds):
                    pipe.send(row)
            pipe.send(None)
        except Exception as error:
            traceback.print_exc()
            pipe.send({"failed": f"{type(error).__name__}: {first_line(error)}"})
