"""Running frozen modules that are kept in half precision, or off the device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn


def at_precision_of(module: nn.Module) -> AbstractContextManager[Any]:
    """Return a context in which a module whose own weights are in half precision takes fp32 inputs and adapters."""
    weight = next(module.parameters())
    return nullcontext() if weight.dtype == torch.float32 else torch.autocast(weight.device.type, weight.dtype)


@contextmanager
def visiting(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Have a module on the device during the block, and then where it was."""
    home = next(module.parameters()).device
    try:
        module.to(device)
        yield
    finally:
        module.to(home)
