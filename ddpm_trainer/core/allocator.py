"""Keeping freed memory in the process, so that each step on a CPU does not fault the same pages in again."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # mallopt's parameters, from malloc.h
_MIB = 2**20


def keep_freed_memory() -> None:
    """For glibc only, and not if the environment already tunes it. 32 MiB is the most that it keeps in its heap."""
    tuned = "malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        for parameter, size in ((_MMAP_THRESHOLD, 32), (_TRIM_THRESHOLD, 1024), (_TOP_PAD, 64)):
            ctypes.CDLL(None).mallopt(parameter, size * _MIB)
