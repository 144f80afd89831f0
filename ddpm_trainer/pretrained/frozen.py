"""Running frozen modules that are kept in half precision, or off the device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ddpm_trainer.models.codecs import Autoencoder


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


class OffDeviceAutoencoder(Autoencoder):
    """An autoencoder that is not among the model's modules. It stays on the CPU, and visits the device to work."""

    def precompute(self, images: Tensor) -> Tensor:
        with visiting(self._vae, images.device):
            return super().precompute(images)

    def decode(self, clean: Tensor) -> Tensor:
        with visiting(self._vae, clean.device):
            return super().decode(clean)

    def modules(self) -> dict[str, nn.Module]:
        return {}
