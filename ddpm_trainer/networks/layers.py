"""Parts that the networks share. Images are [n, channels, height, width], and tokens [n, positions, width]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ddpm_trainer.core.batch import ANY_CLASS, Condition

LayerT = TypeVar("LayerT", nn.Linear, nn.Conv2d)

TIME_FEATURES = 64
"""The sinusoids that the default network and the transformer make of the time."""


@dataclass(frozen=True)
class NetworkShape:
    """What a network must take and give, which follows from the rest of its model."""

    in_channels: int
    """The noisy image's come first. A mixture and a condition may add more."""
    out_channels: int
    height: int
    width: int
    classes: int
    warp_labels: int = 0
    hidden_classes: int = 0

    def grid(self, stride: int) -> tuple[int, int]:
        """Return the rows and columns of the squares of that side which cover an image."""
        return math.ceil(self.height / stride), math.ceil(self.width / stride)


def zeroed(layer: LayerT) -> LayerT:
    """Return the layer with all its parameters at zero. A block whose branch ends in one starts as the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def channels_last(images: Tensor) -> Tensor:
    """Return images in the layout that convolutions are fastest in, and pass on. Weights stay plain for other tools."""
    if images.is_mps:  # where the backward pass of such a convolution has long taken a slow path
        return images
    return images.contiguous(memory_format=torch.channels_last)


def pad_to_multiple(images: Tensor, multiple: int) -> Tensor:
    """Return images with zeros below and to the right, so that both sides are multiples."""
    height, width = images.shape[-2:]
    if height % multiple == 0 and width % multiple == 0:
        return images
    return F.pad(images, (0, -width % multiple, 0, -height % multiple))


def crop_like(padded: Tensor, images: Tensor) -> Tensor:
    """Undo `pad_to_multiple`."""
    return padded[..., : images.shape[2], : images.shape[3]]


class Embedding(nn.Module):
    """The time, and any class, hidden class and warps, as one vector for each image."""

    _LONGEST_PERIOD = 10_000  # in units of the shortest, 2 pi, as in DDPM

    def __init__(self, features: int, width: int, shape: NetworkShape) -> None:
        super().__init__()
        self.features = features
        self.first = nn.Linear(features, width)
        self.second = nn.Linear(width, width)
        self.labels = nn.Embedding(shape.classes + 1, width) if shape.classes else None  # the last row is any class
        self.warps = nn.Linear(shape.warp_labels, width, bias=False) if shape.warp_labels else None
        self.hidden_classes = nn.Linear(shape.hidden_classes, width, bias=False) if shape.hidden_classes else None
        for layer in filter(None, (self.warps, self.hidden_classes)):
            nn.init.normal_(layer.weight)  # as plain as a class from the start, or a short run would not heed it

    def forward(self, time: Tensor, condition: Condition) -> Tensor:
        half = self.features // 2
        frequencies = torch.exp(-math.log(self._LONGEST_PERIOD) * torch.arange(half, device=time.device) / (half - 1))
        angles = time[:, None] * frequencies
        embedding = self.second(F.silu(self.first(torch.cat([angles.sin(), angles.cos()], dim=1))))
        if self.labels is not None and condition.class_ids is not None:
            rows = condition.class_ids % self.labels.num_embeddings  # which takes ANY_CLASS to the last
            embedding = embedding + self.labels(rows)
        if self.warps is not None and condition.warps is not None:
            embedding = embedding + self.warps(condition.warps)
        if self.hidden_classes is not None and condition.hidden_classes is not None:
            embedding = embedding + self.hidden_classes(condition.hidden_classes)
        return F.silu(embedding)

    @torch.no_grad()
    def select_classes(self, class_ids: Sequence[int]) -> None:
        """Become an embedding of other classes, each of which begins as the old class with the given number.

        With no classes at all, what the embedding of any class added is kept in the bias.
        """
        table = torch.zeros_like(self.second.bias)[None] if self.labels is None else self.labels.weight
        if class_ids:
            self.labels = nn.Embedding.from_pretrained(table[[*class_ids, ANY_CLASS]], freeze=False)
        else:
            self.second.bias.add_(table[ANY_CLASS])
            self.labels = None


class Block(nn.Module):
    """A layer of (activations, embedding) that can recompute itself in the backward pass.

    In place of the embedding, a block may take the `Modulation`s that were made of it.
    """

    recompute = False

    def forward(self, x: Tensor, embedding: Any) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self.compute, x, embedding, use_reentrant=False)
        return self.compute(x, embedding)

    def compute(self, x: Tensor, embedding: Any) -> Tensor:
        raise NotImplementedError


class Modulation(NamedTuple):
    """What the embedding does to each image's channels. Both are [n, width]."""

    gain: Tensor
    shift: Tensor


def modulations(layers: Sequence[Any], embedding: Tensor, width: int) -> list[list[Modulation]]:
    """Return what each linear layer makes of the embedding, as one or more pairs of a scale and a shift.

    The layers are one product, since a launch takes longer than any of them, unless that would bypass an adapter.
    """
    if len(layers) < 2 or any(type(layer) is not nn.Linear for layer in layers):
        outputs = [layer(embedding).split(width, dim=1) for layer in layers]
        return [[Modulation(1 + parts[i], parts[i + 1]) for i in range(0, len(parts), 2)] for parts in outputs]
    weight = torch.cat([layer.weight for layer in layers])
    bias = torch.cat([layer.bias for layer in layers])
    scales, shifts = F.linear(embedding, weight, bias).unflatten(1, (-1, 2, width)).unbind(2)
    pairs = list(map(Modulation, (1 + scales).unbind(1), shifts.unbind(1)))
    each = len(pairs) // len(layers)
    return [pairs[first : first + each] for first in range(0, len(pairs), each)]


def modulated_norm(x: Tensor, modulation: Modulation, *, normalise: bool = True) -> Tensor:
    """Return [n, ..., width] activations under a layer norm, scaled and shifted."""
    gain, shift = (vector.reshape(x.shape[0], *[1] * (x.ndim - 2), -1) for vector in modulation)
    x = F.layer_norm(x, x.shape[-1:]) if normalise else x
    return x * gain + shift  # addcmul would save a launch here, and cost two in the backward pass


class Attention(nn.Module):
    """Self-attention over tokens, without its output projection."""

    _WIDEST_WITH_NARROW_HEADS = 128
    _NARROW_HEAD, _WIDE_HEAD = 32, 64

    def __init__(self, width: int) -> None:
        super().__init__()
        head_width = self._NARROW_HEAD if width <= self._WIDEST_WITH_NARROW_HEADS else self._WIDE_HEAD
        self.heads = width // head_width if width % head_width == 0 else 1
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = rearrange(self.qkv(tokens), "n p (three h d) -> three n h p d", three=3, h=self.heads)
        return rearrange(F.scaled_dot_product_attention(query, key, value), "n h p d -> n p (h d)")


class SpatialGate(nn.Module):
    """Learned weights between positions, which gate each token (after gMLP: Liu et al., 2021, arXiv 2105.08050).

    On a CPU it is cheaper than attention, and a short run gets further with it. It begins as a global average.
    """

    _GROUPS = 4

    def __init__(self, width: int, positions: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.weights = nn.Parameter(torch.full((self._GROUPS, positions, positions), 1 / positions))

    def forward(self, tokens: Tensor) -> Tensor:
        mixed = self.weights @ rearrange(self.value(tokens), "n p (g d) -> g p (n d)", g=self._GROUPS)
        return F.relu(self.gate(tokens)) * (1 + rearrange(mixed, "g p (n d) -> n p (g d)", n=tokens.shape[0]))


class TokenBlock(Block):
    """Mixing and a gated MLP, each on tokens that the embedding scales and shifts (after DiT, arXiv 2212.09748)."""

    def __init__(self, mix: nn.Module, width: int, embedding_width: int, dropout: float) -> None:
        super().__init__()
        self.modulation = zeroed(nn.Linear(embedding_width, 4 * width))  # a scale and a shift for each half
        self.mix = mix
        self.project = zeroed(nn.Linear(width, width))
        self.gate = nn.Linear(width, 2 * width)
        self.value = nn.Linear(width, 2 * width)
        self.contract = zeroed(nn.Linear(2 * width, width))
        self.dropout = nn.Dropout(dropout)

    def compute(self, x: Tensor, embedding: Sequence[Modulation]) -> Tensor:
        for_mixing, for_mlp = embedding
        x = x + self.project(self.mix(modulated_norm(x, for_mixing)))
        modulated = modulated_norm(x, for_mlp)
        return x + self.contract(self.dropout(F.relu(self.gate(modulated)) * self.value(modulated)))


class TokenStack(nn.Module):
    """Token blocks over the positions of a feature map, with a learned embedding of each position."""

    _POSITION_STD = 0.02

    def __init__(
        self, grid: tuple[int, int], width: int, embedding_width: int, depth: int, token_mixer: str, dropout: float
    ) -> None:
        super().__init__()
        self.grid = grid
        positions = math.prod(grid)
        self.positions = nn.Parameter(self._POSITION_STD * torch.randn(positions, width))
        self.blocks = nn.ModuleList()
        for _ in range(depth):
            mix = Attention(width) if token_mixer == "attention" else SpatialGate(width, positions)
            self.blocks.append(TokenBlock(mix, width, embedding_width, dropout))

    def forward(self, x: Tensor, embedding: Tensor, trace: list[Tensor] | None = None) -> Tensor:
        """Return the feature map. A `trace` is given the tokens before the first block, and after each."""
        tokens = rearrange(x, "n c h w -> n (h w) c") + self.positions
        if trace is not None:
            trace.append(tokens)
        of_blocks = modulations([block.modulation for block in self.blocks], embedding, x.shape[1])
        for block, own in zip(self.blocks, of_blocks, strict=True):
            tokens = block(tokens, own)
            if trace is not None:
                trace.append(tokens)
        return rearrange(tokens, "n (h w) c -> n c h w", h=x.shape[2])
