"""Keeping torch's CPU threads from spinning while other processes need the cores.

A thread that has finished its part of an operation spins for milliseconds before it sleeps. On an idle machine that is
quickest. On a busy one it holds the core that the last thread needs, at each of a step's thousand operations.

Fewer threads would round differently, and GNU OpenMP reads how long to spin only when it is loaded. But its manual
(under GOMP_SPINCOUNT) says that it hardly spins while it has more threads than there are CPUs. So for as long as the
machine is busy, we keep some sleeping teams of its threads in being.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil
import torch

_SECONDS_BETWEEN_LOOKS = 0.5
_TOLERATED_SHORTAGE = 0.3  # cores
_VALUES_FOR_A_TEAM = 2**16  # torch shares out an operation on more than 2**15


@contextmanager
def yielding_to_other_processes() -> Iterator[None]:
    """Watch the machine during the block. This is for Linux, and gives way to an environment that sets the policy."""
    is_chosen = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    with ExitStack() as closing:
        if torch.get_num_threads() > 1 and hasattr(os, "sched_getaffinity") and not is_chosen:
            is_over = threading.Event()
            watcher = threading.Thread(target=_watch, args=(torch.get_num_threads(), is_over), daemon=True)
            watcher.start()
            closing.callback(watcher.join)
            closing.callback(is_over.set)
        yield


def _watch(threads: int, is_over: threading.Event) -> None:
    cpus = os.sched_getaffinity(0)
    loads = _cores_used_by_others(cpus, is_over)

    def is_crowded(load: float) -> bool:
        return load + threads > len(cpus) + _TOLERATED_SHORTAGE

    for load in loads:
        if is_crowded(load):
            with _sleeping_teams(len(cpus) // (threads - 1)):  # each adds all but one of its threads to the count
                next((later for later in loads if not is_crowded(later)), None)


def _cores_used_by_others(cpus: set[int], is_over: threading.Event) -> Iterator[float]:
    """Yield how many of these CPUs other processes have kept busy since the last look."""

    def seconds_of_others() -> float:
        ours = [times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in cpus]
        return sum(times.user + times.nice + times.system for times in ours) - time.process_time()

    then, used_then = time.monotonic(), seconds_of_others()
    while not is_over.wait(_SECONDS_BETWEEN_LOOKS):
        now, used = time.monotonic(), seconds_of_others()
        yield (used - used_then) / (now - then)
        then, used_then = now, used


@contextmanager
def _sleeping_teams(count: int) -> Iterator[None]:
    """Keep idle teams. A thread that runs a parallel operation gets one, which lasts as long as it does."""
    is_over = threading.Event()

    def lead_a_team() -> None:
        torch.ones(_VALUES_FOR_A_TEAM)
        is_over.wait()

    leaders = [threading.Thread(target=lead_a_team, daemon=True) for _ in range(count)]
    for leader in leaders:
        leader.start()
    try:
        yield
    finally:
        is_over.set()
        for leader in leaders:
            leader.join()
