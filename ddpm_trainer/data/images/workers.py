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
from typing import NamedTuple

from ddpm_trainer.core.cpu import usable_cores
from ddpm_trainer.data.entries import Entry, Unusable
from ddpm_trainer.data.images.resize import Resized, Target, resize_entry
from ddpm_trainer.errors import TrainerError

_CHUNK_ENTRIES = 64
_CHUNK_BYTES = 2**20
_CHUNKS_PER_WORKER = 3  # under way at once
_BYTES_IN_FLIGHT = 2**28
_MOST_WORKERS = 32
_SECONDS_BETWEEN_PARENT_CHECKS = 0.5

Outcome = Resized | Unusable


class _Job(NamedTuple):
    """A chunk of entries that has been sent to the workers."""

    entries: list[Entry]
    size: int
    """The bytes of their content."""
    outcomes: Future[list[Outcome]]


def resize_in_parallel(entries: Iterable[Entry], target: Target) -> Iterator[tuple[Entry, Outcome]]:
    """Yield each entry in order, with its pixels or the reason why it has none."""
    workers = min(usable_cores(), _MOST_WORKERS)
    pending: deque[_Job] = deque()

    def collect(most_pending: int) -> Iterator[tuple[Entry, Outcome]]:
        """Wait for the oldest jobs and yield their outcomes, until the rest are few and small enough."""
        while len(pending) > most_pending or sum(job.size for job in pending) > _BYTES_IN_FLIGHT:
            oldest = pending[0]  # it stays there for now, so that a crash can be blamed on it
            yield from zip(oldest.entries, oldest.outcomes.result(), strict=True)
            pending.popleft()

    with _start_pool(workers) as pool:
        try:
            for chunk, size in _chunks(entries):
                pending.append(_Job(chunk, size, pool.submit(_resize_chunk, chunk, target)))
                yield from collect(most_pending=_CHUNKS_PER_WORKER * workers)
            yield from collect(most_pending=0)
        except BrokenExecutor as error:
            near = f" at or soon after {pending[0].entries[0].name}" if pending else ""
            raise TrainerError(f"A decoder crashed or ran out of memory{near}.") from error


def _start_pool(workers: int) -> Executor:
    """Return a pool of forked processes where that is possible, and of threads elsewhere.

    Small files are mostly Python's work, which threads cannot share. But only Linux forks safely and at once.
    """
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return ThreadPoolExecutor(workers)
    fork = multiprocessing.get_context("fork")
    return ProcessPoolExecutor(workers, fork, initializer=_end_with_parent, initargs=(os.getpid(),))


def _end_with_parent(parent: int) -> None:
    """Make this worker leave Ctrl-C to its parent, and exit when the parent has gone.

    An orphan would wait for work for ever, and hold the cache's lock.
    """

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_SECONDS_BETWEEN_PARENT_CHECKS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _resize_chunk(chunk: list[Entry], target: Target) -> list[Outcome]:
    """Return the outcome of each entry. This runs in a worker."""
    outcomes: list[Outcome] = []
    for entry in chunk:
        try:
            outcomes.append(resize_entry(entry, target))
        except Unusable as error:
            outcomes.append(type(error)(*error.args))  # without the traceback, which holds the image
    return outcomes


def _chunks(entries: Iterable[Entry]) -> Iterator[tuple[list[Entry], int]]:
    """Yield the entries in chunks, each with its size in bytes.

    Small images go to a worker many at a time, and large ones singly.
    """
    chunk = []
    size = 0
    for entry in entries:
        chunk.append(entry)
        size += _content_size(entry)
        if len(chunk) == _CHUNK_ENTRIES or size > _CHUNK_BYTES:
            yield chunk, size
            chunk = []
            size = 0
    if chunk:
        yield chunk, size


def _content_size(entry: Entry) -> int:
    """Return the bytes of an entry's content, or 0 if it cannot be read."""
    with suppress(OSError, TypeError):
        if isinstance(entry.content, Path):
            return entry.content.stat().st_size
        return memoryview(entry.content).nbytes  # type: ignore[arg-type]
    return 0
