"""A new run's default batch, fitted to the memory and the number of its GPUs."""

from typing import Any

import torch
from torch import Tensor, nn

from ddpm_trainer.config.launch import LaunchSpec
from ddpm_trainer.core.batch import Stream
from ddpm_trainer.core.devices import SHARE_OF_MEMORY_FOR_DATA
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.training.ema import BufferSnapshot
from ddpm_trainer.training.replica import Replica

_COPIES_OF_TRAINED_WEIGHTS = 6  # themselves, the gradient, two moments, the EMA and the update's temporaries
_ALLOWANCE = 1.5  # on what is saved for the backward pass: for its gradients, cuDNN's workspace and fragmentation
_BYTES_FOR_CUDA = 2**30  # its context and its libraries


def fit_batch_size(usual: int, model: nn.Module, stream: Stream, distributed: Distributed, launch: LaunchSpec) -> int:
    """Return the global batch. Each GPU gets the `usual` one, halved until it fits, while the data has that many."""
    fewest = distributed.size * launch.accumulate
    if distributed.gpu_memory is None:
        return max(usual, fewest)
    room = (1 - SHARE_OF_MEMORY_FOR_DATA) * distributed.gpu_memory - _BYTES_FOR_CUDA - _bytes_of_weights(model)
    one, two = (
        _saved_bytes(model, stream.batch_at(0, 1, range(count), usual, distributed.device), distributed, launch)
        for count in (1, 2)
    )
    each = usual
    while each > 1 and _ALLOWANCE * (one + (two - one) * (each / launch.accumulate - 1)) > room:
        each //= 2
    batch_size = max(min(each * distributed.size, max(usual, len(stream))), fewest)
    if batch_size != usual:
        cards = f"{distributed.size} GPU(s) of {distributed.gpu_memory / 2**30:.0f} GiB"
        distributed.say(f"The default batch of {usual} becomes {batch_size} on {cards}; --batch-size overrules.")
    return batch_size


def _bytes_of_weights(model: nn.Module) -> int:
    return sum(
        weight.nbytes * (_COPIES_OF_TRAINED_WEIGHTS if weight.requires_grad else 1) for weight in model.parameters()
    )


def _saved_bytes(model: nn.Module, batch: Any, distributed: Distributed, launch: LaunchSpec) -> int:
    """Return the bytes that a forward pass saves for the backward one, besides weights. They follow from shapes."""
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    saved: dict[int, torch.UntypedStorage] = {}  # held, so that no address is used twice

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    buffers = BufferSnapshot(model)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        Replica(model, distributed, seed=0, precision=launch.precision, compiled=False).forward(batch)
    buffers.restore()
    return max(
        distributed.gather(sum(storage.nbytes() for address, storage in saved.items() if address not in weights))
    )
