"""How many cores this process may use. It imports no torch, since the processes that decode images ask too."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil


def usable_cores() -> int:
    """Return the least of the physical cores, the affinity mask and a container's quota."""
    logical = psutil.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or logical
    # Sibling threads of a core only slow matrix products down, but a small virtual machine may report one core.
    limits = [logical, max(2, physical)]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # "max" stands for no quota
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)
