"""Sending an object that may hold gigabytes of tensors from the main process to the others."""

import io
import pickle
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def broadcast(value: T, group: Any) -> T:
    """Return the main process's value on every process.

    torch's own call pickles an object whole, and holds up to four copies of it. Here only the rest is pickled, and each
    tensor goes by itself, straight into its place.
    """
    is_main = dist.get_rank() == 0
    pickled = io.BytesIO()
    tensors: list[Tensor] = []
    if is_main:
        _LeavingTensorsOut(pickled, tensors).dump(value)
    header: list[Any] = [pickled, [(tensor.shape, tensor.dtype) for tensor in tensors]]
    dist.broadcast_object_list(header, group=group, src=0)
    pickled, forms = header
    if not is_main:
        tensors = [torch.empty(shape, dtype=dtype) for shape, dtype in forms]
    for tensor in tensors:
        dist.broadcast(tensor.contiguous().view(-1).view(torch.uint8), group=group, src=0)  # gloo lacks some types
    return value if is_main else _PuttingTensorsBack(io.BytesIO(pickled.getvalue()), tensors).load()


class _LeavingTensorsOut(pickle.Pickler):
    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_id(self, value: object) -> int | None:
        if type(value) is not Tensor or not value.is_cpu or value.is_sparse or value.numel() < 2:
            return None
        self._tensors.append(value)
        return len(self._tensors) - 1


class _PuttingTensorsBack(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]
