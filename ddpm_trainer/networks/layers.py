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


def norm_groups(*widths: int) -> int:
    """32 as in the papers; fewer where a width is narrow, so that a group has at least 4 channels."""
    return math.gcd(32, *(width // 4 for width in widths))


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


class TransformerBlock(Block):
    """Attention and an MLP, each on tokens that the embedding scales and shifts (after DiT, arXiv 2212.09748)."""

    def __init__(self, width: int, embedding_width: int, dropout: float, expansion: int) -> None:
        super().__init__()
        head_width = 32 if width <= 128 else 64
        self.heads = width // head_width if width % head_width == 0 else 1
        self.modulation = zeroed(nn.Linear(embedding_width, 4 * width))
        self.qkv, self.project = nn.Linear(width, 3 * width), zeroed(nn.Linear(width, width))
        self.expand, self.contract = nn.Linear(width, expansion * width), zeroed(nn.Linear(expansion * width, width))
        self.dropout = nn.Dropout(dropout)

    def compute(self, x: Tensor, embedding: Tensor) -> Tensor:
        for_attention, for_mlp = self.modulation(embedding).chunk(2, dim=1)
        qkv = self.qkv(modulated_norm(x, for_attention))
        query, key, value = rearrange(qkv, "n p (three h d) -> three n h p d", three=3, h=self.heads)
        x = x + self.project(rearrange(F.scaled_dot_product_attention(query, key, value), "n h p d -> n p (h d)"))
        return x + self.contract(self.dropout(F.silu(self.expand(modulated_norm(x, for_mlp)))))


def modulated_norm(tokens: Tensor, scale_and_shift: Tensor) -> Tensor:
    scale, shift = scale_and_shift[:, None].chunk(2, dim=2)
    return torch.addcmul(shift, F.layer_norm(tokens, tokens.shape[-1:]), 1 + scale)


class TokenStack(nn.Module):
    """Transformer blocks over the positions of a feature map, with a learned embedding of each position."""

    def __init__(
        self, size: tuple[int, int], width: int, embedding_width: int, depth: int, dropout: float, expansion: int
    ) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.02 * torch.randn(size[0] * size[1], width))
        self.blocks = nn.ModuleList(TransformerBlock(width, embedding_width, dropout, expansion) for _ in range(depth))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        tokens = rearrange(x, "n c h w -> n (h w) c") + self.positions
        for block in self.blocks:
            tokens = block(tokens, embedding)
        return rearrange(tokens, "n (h w) c -> n c h w", h=x.shape[2])
