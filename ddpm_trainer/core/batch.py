"""What the data hands to the built-in models: images, each with its condition and its random key."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

ANY_CLASS = -1


class Condition(NamedTuple):
    """What a model is told about each of n images. A field is None where it is told nothing of that kind.

    The data fills the fields that it has. A model's conditioner then makes of those what its network reads.
    """

    class_ids: Tensor | None = None
    """[n] class numbers, or ANY_CLASS."""
    captions: list[str] | None = None
    text_embeddings: Tensor | None = None
    """[n, tokens, width], which the network attends to."""
    text_mask: Tensor | None = None
    """[n, tokens]: 1 for a caption's own tokens, and 0 for padding. None stands for no padding."""
    pooled_text: Tensor | None = None
    """[n, width]: one embedding of the whole caption."""
    framing: Tensor | None = None
    """[n, 6] in pixels: the photograph's own height and width, the top and left of its crop, and the crop's size."""
    input_images: Tensor | None = None
    """[n, channels, height, width] in -1..1: the pictures that the images are made from."""
    input_known: Tensor | None = None
    """[n, 1, height, width]: 1 where the input is given, and 0 in its holes. None stands for no holes."""
    input_channels: Tensor | None = None
    """[n, channels, height, width], which are joined to the noisy images."""
    warps: Tensor | None = None
    """[n, labels]: how --augment has warped the images. None stands for all 0, which is not at all."""
    hidden_classes: Tensor | None = None
    """[n, classes]: weights that sum to 1, or all 0 where the class is not told. None stands for all 0."""

    @staticmethod
    def join(conditions: Sequence["Condition"]) -> "Condition":
        """Return the rows of several conditions of one kind as one condition."""
        return Condition(*(_join_field(parts) for parts in zip(*conditions, strict=True)))

    def row(self, index: int) -> "Condition":
        """Return the condition of one image."""
        return Condition._make(None if field is None else field[index : index + 1] for field in self)

    def with_fields_of(self, other: "Condition") -> "Condition":
        """Return this condition with every field that the other one fills."""
        filled: dict[str, Any] = {name: field for name, field in other._asdict().items() if field is not None}
        return self._replace(**filled)

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> "Condition":
        """Return this condition with each of its tensors changed."""
        return Condition._make(change(field) if isinstance(field, Tensor) else field for field in self)

    def to(self, device: torch.device, **options: Any) -> "Condition":
        """Return this condition with its tensors on the device."""
        return self.map_tensors(lambda tensor: tensor.to(device, **options))


def _join_field(parts: Sequence[Any]) -> Any:
    if parts[0] is None:
        return None
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else list(chain.from_iterable(parts))


class Prior(NamedTuple):
    """The rows of a batch that preserve a base model's prior, as DreamBooth's class images do."""

    rows: Tensor
    """[n] booleans. Half of them are true."""
    weight: float


class Batch(NamedTuple):
    """Some of one step's examples. Nothing in a row depends on how the step was split."""

    images: Tensor
    """[n, channels, height, width] in -1..1."""
    condition: Condition
    keys: Tensor
    """[n] random keys, a function of (seed, step, position)."""
    positions: Tensor
    """[n] places in the step's global batch, from 0."""
    global_size: int
    prior: Prior | None = None
    precomputed: Tensor | None = None
    """What the model's codec makes of the images, where that has been computed once and kept."""
    loss_weights: Tensor | None = None
    """[n, 1, height, width] in 0..1: how much the error at each pixel counts."""


@runtime_checkable
class Stream(Protocol):
    """Endless data that can produce any part of any step on demand, and so has no state."""

    def __len__(self) -> int:
        """Return the number of examples in an epoch."""

    def batch_at(self, seed: int, step: int, positions: range, batch_size: int, device: torch.device) -> Batch:
        """Return the examples at these positions of that step's global batch."""
