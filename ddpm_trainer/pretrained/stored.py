"""What can be told of stored weights without reading them: their names, their precision and a fingerprint."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from ddpm_trainer.core.text import hash_of_bytes
from ddpm_trainer.errors import TrainerError, first_line

SAMPLED = "sampled-"
"""Begins a fingerprint that is of a sample of the weights. Any other is a hash of them all."""

_VALUES_IN_A_SAMPLE = 256


class Header(NamedTuple):
    """What a .safetensors file says of itself."""

    shapes: dict[str, list[int]]
    metadata: dict[str, str]

    def mentions(self, part: str) -> bool:
        """Return whether some tensor's name has this in it."""
        return any(part in name for name in self.shapes)


def read_header(path: Path) -> Header:
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return Header({name: file.get_slice(name).get_shape() for name in names}, file.metadata() or {})
    except (OSError, SafetensorError) as error:
        raise TrainerError(f"Cannot read {path}: {first_line(error)}.") from error


def mapped_tensors(component: Path, variant: str | None) -> dict[str, Tensor]:
    """Return the tensors in the folder of a pipeline's component. They are mapped, so only what is used is read."""
    tensors: dict[str, Tensor] = {}
    for path in sorted(component.glob("*.safetensors")):
        _, _, variant_and_shard = path.stem.partition(".")  # as in model.fp16-00001-of-00002
        if variant_and_shard.partition("-")[0] == (variant or ""):
            read_header(path)
            tensors |= load_file(path)
    return tensors


def stored_dtype(tensors: Mapping[str, Tensor], least_dimensions: int = 1) -> torch.dtype:
    """Return the half precision that all the weights of that many dimensions have, or else fp32."""
    dtypes = {each.dtype for name, each in tensors.items() if name.endswith("weight") and each.ndim >= least_dimensions}
    return dtypes.pop() if dtypes in ({torch.float16}, {torch.bfloat16}) else torch.float32


def sampled_fingerprint(tensors: Iterable[Tensor]) -> str:
    """Return a hash of the first, middle and last values of each tensor, which leaves most of a model unread.

    Training or merging changes nearly every value of a tensor that it touches, so this tells such models apart.
    The system maps up to 2 MB of a file around each sample. That counts as resident, but is given up on demand.
    """

    def samples() -> Iterator[memoryview]:
        for tensor in tensors:
            values = tensor.detach().flatten()
            for first in (0, len(values) // 2, max(0, len(values) - _VALUES_IN_A_SAMPLE)):
                yield values[first : first + _VALUES_IN_A_SAMPLE].float().contiguous().numpy().data

    return SAMPLED + hash_of_bytes(samples())
