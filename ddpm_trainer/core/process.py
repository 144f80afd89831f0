"""What this process has of the machine, and its switches. Each of those is a context that puts back what it found."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from ddpm_trainer.core.cpu import usable_cores
from ddpm_trainer.core.devices import using_tf32

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # mallopt's parameters, from malloc.h
_MIB = 2**20

# 32 MiB is the largest block that glibc keeps in its heap.
_MALLOC_FOR_TRAINING = {_M_MMAP_THRESHOLD: 32 * _MIB, _M_TRIM_THRESHOLD: 1024 * _MIB, _M_TOP_PAD: 64 * _MIB}
# The values cannot be read back. These are where glibc's own adjustment ends in a process that frees large blocks.
_MALLOC_AFTERWARDS = {_M_MMAP_THRESHOLD: 32 * _MIB, _M_TRIM_THRESHOLD: 64 * _MIB, _M_TOP_PAD: _MIB // 8}

_CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"


def under_launcher() -> bool:
    """Return whether `accelerate launch` or torchrun started this process."""
    return "ACCELERATE_DYNAMO_BACKEND" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


@contextmanager
def set_up_for_training(device: torch.device, threads: int | None, *, deterministic: bool) -> Iterator[None]:
    """Set every switch that training steps want."""
    with ExitStack() as switches:
        switches.enter_context(using_threads(threads))
        if device.type == "cpu":
            switches.enter_context(_keeping_freed_memory())
        if device.type == "cuda":
            switches.enter_context(_fast_cuda_kernels(search=not deterministic))
        if deterministic:
            switches.enter_context(_deterministic_kernels())
        yield


@contextmanager
def set_up_for_sampling(device: torch.device, threads: int | None) -> Iterator[None]:
    """Set the switches that `sample` and `evaluate` want. A search for kernels would take longer than it saves."""
    on_device = _fast_cuda_kernels(search=False) if device.type == "cuda" else nullcontext()
    with using_threads(threads), on_device:
        yield


@contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    """Compute on that many CPU threads, or by default on this process's share of the cores.

    The launcher sets OMP_NUM_THREADS=1 for its own reasons, which would leave a CPU run on one core.
    """
    before = torch.get_num_threads()
    if threads is None and under_launcher() and os.environ.get("OMP_NUM_THREADS") == "1":
        threads = max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    # Always, since the call also stops MKL from choosing its own number, and every launch must round alike.
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _keeping_freed_memory() -> Iterator[None]:
    """Keep freed memory in the process, so that each step does not fault the same pages in again.

    This is for glibc only, and gives way to an environment that already tunes it.
    """
    tuned = "malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(name.startswith("MALLOC_") for name in os.environ)
    with ExitStack() as undo:
        if platform.libc_ver()[0] == "glibc" and not tuned:
            _set_malloc(_MALLOC_FOR_TRAINING)
            undo.callback(_set_malloc, _MALLOC_AFTERWARDS)
        yield


def _set_malloc(sizes: dict[int, int]) -> None:
    for parameter, size in sizes.items():
        ctypes.CDLL(None).mallopt(parameter, size)


@contextmanager
def _fast_cuda_kernels(*, search: bool) -> Iterator[None]:
    """Use TF32 in matrix products, as convolutions do already, and let cuDNN search for its fastest kernels."""
    searched = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = search
    try:
        with using_tf32(allowed=True):
            yield
    finally:
        torch.backends.cudnn.benchmark = searched


@contextmanager
def _deterministic_kernels() -> Iterator[None]:
    """Use only kernels that repeat bit for bit. cuBLAS needs a fixed workspace for that."""
    with ExitStack() as undo:
        if _CUBLAS_WORKSPACE not in os.environ:
            os.environ[_CUBLAS_WORKSPACE] = ":4096:8"
            undo.callback(os.environ.pop, _CUBLAS_WORKSPACE, None)
        enabled = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(torch.use_deterministic_algorithms, enabled, warn_only=warn_only)
        torch.use_deterministic_algorithms(mode=True)
        yield
