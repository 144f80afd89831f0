"""Parts that the networks share. Images are [n, channels, height, width], and tokens [n, positions, width]."""

import math
from typing import TypeVar

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

LayerT = TypeVar("LayerT", nn.Linear, nn.Conv2d)


def zeroed(layer: LayerT) -> LayerT:
    """Ending a branch with zeros makes each block start as the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def channels_last(images: Tensor) -> Tensor:
    """Convolutions are faster in this layout, and pass it on. Weights stay plain, as other tools expect them."""
    return images.contiguous(memory_format=torch.channels_last)


def pad_to_multiple(images: Tensor, multiple: int) -> Tensor:
    height, width = images.shape[-2:]
    return (
        F.pad(images, (0, -width % multiple, 0, -height % multiple))
        if height % multiple or width % multiple
        else images
    )


class Embedding(nn.Module):
    """Time, and the class if there are any, as one vector. Class number `classes` stands for "any"."""

    def __init__(self, features: int, width: int, classes: int) -> None:
        super().__init__()
        self.features = features
        self.first, self.second = nn.Linear(features, width), nn.Linear(width, width)
        self.labels = nn.Embedding(classes + 1, width) if classes else None

    def forward(self, time: Tensor, labels: Tensor | None) -> Tensor:
        half = self.features // 2  # sinusoids with periods from 2 pi to 10,000 times that, as in DDPM
        frequencies = torch.exp(-math.log(10_000) * torch.arange(half, device=time.device) / (half - 1))
        angles = time[:, None] * frequencies
        embedding = self.second(F.silu(self.first(torch.cat([angles.sin(), angles.cos()], dim=1))))
        if self.labels is not None:
            embedding = embedding + self.labels(labels)
        return F.silu(embedding)


class Block(nn.Module):
    """A layer of (activations, embedding) that can recompute itself in the backward pass."""

    recompute = False

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self.compute, x, embedding, use_reentrant=False)
        return self.compute(x, embedding)

    def compute(self, x: Tensor, embedding: Tensor) -> Tensor:
        raise NotImplementedError


def modulated_norm(x: Tensor, scale_and_shift: Tensor, normalise: bool = True) -> Tensor:
    """For [n, ..., width] and [n, 2 * width]."""
    scale, shift = scale_and_shift.reshape(len(x), *[1] * (x.ndim - 2), -1).chunk(2, dim=-1)
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]) if normalise else x, 1 + scale)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        head_width = 32 if width <= 128 else 64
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
        self.gate, self.value = nn.Linear(width, width), nn.Linear(width, width)
        self.weights = nn.Parameter(torch.full((self._GROUPS, positions, positions), 1 / positions))

    def forward(self, tokens: Tensor) -> Tensor:
        mixed = self.weights @ rearrange(self.value(tokens), "n p (g d) -> g p (n d)", g=self._GROUPS)
        return F.relu(self.gate(tokens)) * (1 + rearrange(mixed, "g p (n d) -> n p (g d)", n=len(tokens)))


class TokenBlock(Block):
    """Mixing and a gated MLP, each on tokens that the embedding scales and shifts (after DiT, arXiv 2212.09748)."""

    def __init__(self, mix: nn.Module, width: int, embedding_width: int, dropout: float) -> None:
        super().__init__()
        self.modulation = zeroed(nn.Linear(embedding_width, 4 * width))
        self.mix, self.project = mix, zeroed(nn.Linear(width, width))
        self.gate, self.value = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.contract = zeroed(nn.Linear(2 * width, width))
        self.dropout = nn.Dropout(dropout)

    def compute(self, x: Tensor, embedding: Tensor) -> Tensor:
        for_mixing, for_mlp = self.modulation(embedding).chunk(2, dim=1)
        x = x + self.project(self.mix(modulated_norm(x, for_mixing)))
        shown = modulated_norm(x, for_mlp)
        return x + self.contract(self.dropout(F.relu(self.gate(shown)) * self.value(shown)))


class TokenStack(nn.Module):
    """Token blocks over the positions of a feature map, with a learned embedding of each position."""

    def __init__(
        self, size: tuple[int, int], width: int, embedding_width: int, depth: int, token_mixer: str, dropout: float
    ) -> None:
        super().__init__()
        positions = size[0] * size[1]
        self.positions = nn.Parameter(0.02 * torch.randn(positions, width))
        mixers = (
            Attention(width) if token_mixer == "attention" else SpatialGate(width, positions) for _ in range(depth)
        )
        self.blocks = nn.ModuleList(TokenBlock(mix, width, embedding_width, dropout) for mix in mixers)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        tokens = rearrange(x, "n c h w -> n (h w) c") + self.positions
        for block in self.blocks:
            tokens = block(tokens, embedding)
        return rearrange(tokens, "n (h w) c -> n c h w", h=x.shape[2])
