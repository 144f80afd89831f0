"""Counting a step's arithmetic, and the most that the device can do."""

import statistics
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common import now

_PEAK_MATRIX_SIDE = {"cpu": 1536, "cuda": 8192}


def seconds_for(work: Callable[[], object], at_least: float) -> float:
    """Return the mean time of a call, over at least that many seconds of calls after an untimed one."""
    work()
    times: list[float] = []
    while not times or sum(times) < at_least:
        began = now()
        work()
        times.append(now() - began)
    return statistics.mean(times)


def peak_rate(device: str, seconds: float, dtype: torch.dtype = torch.float32) -> float:
    """Return the operations a second of a large matrix product."""
    side = _PEAK_MATRIX_SIDE[device]
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / seconds_for(lambda: matrix @ matrix, seconds)


def count_operations(work: Callable[[], object]) -> int:
    # The counter misses the CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()
