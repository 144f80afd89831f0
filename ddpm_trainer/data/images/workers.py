"""Decoding on all cores, in order, with a bounded amount under way."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ddpm_trainer.core.cpu import usable_cores
from ddpm_trainer.data.entries import Entry, Unusable
from ddpm_trainer.data.images.resize import Resized, Target, resize_entry
from ddpm_trainer.errors import TrainerError

_CHUNK_ENTRIES, _CHUNK_BYTES, _BYTES_IN_FLIGHT = 64, 2**20, 2**28
_MOST_WORKERS = 32

Outcome = Resized | Unusable


def resize_in_parallel(entries: Iterable[Entry], target: Target) -> Iterator[tuple[Entry, Outcome]]:
    workers = min(usable_cores(), _MOST_WORKERS)
    pending: deque[tuple[list[Entry], int, Future[list[Outcome]]]] = deque()

    def finished(leaving: int) -> Iterator[tuple[Entry, Outcome]]:
        while len(pending) > leaving or sum(size for _, size, _ in pending) > _BYTES_IN_FLIGHT:
            yield from zip(pending[0][0], pending[0][2].result(), strict=True)
            pending.popleft()

    with _pool(workers) as pool:
        try:
            for chunk, size in _chunks(entries):
                pending.append((chunk, size, pool.submit(_resize_chunk, chunk, target)))
                yield from finished(leaving=3 * workers)
            yield from finished(leaving=0)
        except BrokenExecutor as error:
            near = f" at or soon after {pending[0][0][0].name}" if pending else ""
            raise TrainerError(f"A decoder crashed or ran out of memory{near}.") from error


def _pool(workers: int) -> Executor:
    """Small files are mostly Python's work, which threads cannot share. But only Linux forks safely and at once."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return ThreadPoolExecutor(workers)
    return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _end_with, (os.getpid(),))


def _end_with(parent: int) -> None:
    """An orphan would wait for work for ever, and hold the cache's lock."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _resize_chunk(chunk: list[Entry], target: Target) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for entry in chunk:
        try:
            outcomes.append(resize_entry(entry, target))
        except Unusable as error:
            outcomes.append(type(error)(str(error)))  # without the traceback, which holds the image
    return outcomes


def _chunks(entries: Iterable[Entry]) -> Iterator[tuple[list[Entry], int]]:
    """Small images go to a worker many at a time, and large ones singly."""
    chunk, size = [], 0
    for entry in entries:
        chunk.append(entry)
        with suppress(OSError, TypeError):  # one that cannot be read has no size
            content = entry.content
            size += content.stat().st_size if isinstance(content, Path) else memoryview(content).nbytes  # type: ignore[arg-type]
        if len(chunk) == _CHUNK_ENTRIES or size > _CHUNK_BYTES:
            yield chunk, size
            chunk, size = [], 0
    if chunk:
        yield chunk, size
