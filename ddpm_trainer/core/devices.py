"""What a device can do, and what is wrong with one that is not being used as it could be."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import psutil
import torch

from ddpm_trainer.core.randomness import Purpose, uniform
from ddpm_trainer.errors import TrainerError

GPU_TYPES = ("cuda",)
"""Tests and benchmarks add "cpu", and so run the code for a GPU on a machine that has none."""

SHARE_OF_MEMORY_FOR_DATA = 1 / 8
"""The most of a GPU's memory in which training images are kept."""

_AUTOCAST_DTYPES = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_INSTALL_GUIDE = "https://pytorch.org/get-started/locally"
_FIRST_WITH_BF16 = (8, 0)  # the compute capability of Ampere, which also brought TF32


def is_gpu(device: torch.device) -> bool:
    """Return whether work is queued on the device, so that each launch has a cost and reading a value is a wait."""
    return device.type in GPU_TYPES


def is_ampere_or_later(device: torch.device) -> bool:
    """Return whether the device is a GPU with bf16 and TF32 in hardware. An older one emulates bf16, slowly."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _FIRST_WITH_BF16


def has_native_bf16(device: torch.device) -> bool:
    """Return whether the device has instructions for bf16. A CPU without them is many times slower than in fp32."""
    if device.type == "cpu":
        return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return is_ampere_or_later(device)


def memory_of(device: torch.device) -> int:
    """Return all of the device's memory in bytes. What is free would make one command give different runs."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return the context for a precision of "bf16" or "fp16", or with "no" one that turns autocast off."""
    dtype = _AUTOCAST_DTYPES[precision]
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


@contextmanager
def in_full_precision(device: torch.device) -> Iterator[None]:
    """Turn autocast and TF32 off inside the block."""
    with (
        using_tf32(allowed=False) if device.type == "cuda" else nullcontext(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


@contextmanager
def using_tf32(*, allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 in matrix products inside the block, by whichever of torch's two switches is in use."""
    try:
        before, wanted = torch.get_float32_matmul_precision(), "high" if allowed else "highest"
        switch = torch.set_float32_matmul_precision
    except RuntimeError:  # the program has set the newer one, and torch refuses a mix of the two
        before, wanted = torch.backends.cuda.matmul.fp32_precision, "tf32" if allowed else "ieee"
        switch = partial(setattr, torch.backends.cuda.matmul, "fp32_precision")
    switch(wanted)
    try:
        yield
    finally:
        switch(before)


def unusable_gpu_warning() -> str | None:
    """Return a warning if the machine has NVIDIA's driver, nobody has hidden its cards, and torch cannot use them."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or torch.cuda.is_available() or not shutil.which("nvidia-smi"):
        return None
    cause = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "was built without CUDA"
    return (
        f"This machine has an NVIDIA driver, but torch {torch.__version__} {cause} and finds no GPU, so this runs on "
        f"the CPU. A run that begins here keeps a CPU's small network. Install the right torch from {_INSTALL_GUIDE}, "
        "or give --device cpu."
    )


def check_device(device: torch.device) -> None:
    """Raise unless the device runs a kernel, and gives the same random numbers as the CPU.

    Those rest on 64-bit products that wrap around, which a device could get wrong in silence.
    """
    keys = torch.tensor([-(2**63), -1, 0, 2**63 - 1])
    try:
        found = uniform(keys.to(device), Purpose.NOISE, [64]).cpu()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        raise TrainerError(
            f"torch {torch.__version__} has no kernels for this GPU. Install one that has from {_INSTALL_GUIDE}."
        ) from error
    if not torch.equal(found, uniform(keys, Purpose.NOISE, [64])):
        raise TrainerError(f"The device {device} computes wrong random numbers. Upgrade torch, or give --device cpu.")
