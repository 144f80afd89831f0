"""Getting rows of the store's arrays to the device."""

import numpy as np
import torch
from torch import Tensor

from ddpm_trainer.core.devices import SHARE_OF_MEMORY_FOR_DATA, is_gpu, memory_of


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a tensor on the device. A copy from pinned memory does not wait for the work that a GPU has queued."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Gatherer:
    """Takes rows of arrays to a device. Arrays that fit on a GPU stay there, so that only row numbers are sent."""

    def __init__(self, share_of_memory: float = SHARE_OF_MEMORY_FOR_DATA) -> None:
        self._share_of_memory = share_of_memory
        self._resident: dict[int, tuple[np.ndarray, Tensor]] = {}
        """By the array's id, which stays its own while it is held here."""

    def __call__(self, array: np.ndarray, rows: np.ndarray, device: torch.device) -> Tensor:
        if is_gpu(device) and (whole := self._on_device(array, device)) is not None:
            return whole.index_select(0, send(torch.from_numpy(rows.astype(np.int64)), device))
        return send(torch.from_numpy(array[rows]), device)

    def _on_device(self, array: np.ndarray, device: torch.device) -> Tensor | None:
        if id(array) not in self._resident:
            held = sum(other.nbytes for other, _ in self._resident.values())
            if held + array.nbytes > self._share_of_memory * memory_of(device):
                return None
            self._resident[id(array)] = array, torch.tensor(array, device=device)
        return self._resident[id(array)][1]
