"""The U-Net of Ho, Jain and Abbeel, 2020, arXiv 2006.11239, appendix B.

It maps weight for weight onto diffusers' UNet2DModel; pretrained/export.py has the names.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ddpm_trainer.networks.layers import Block, Embedding, channels_last, pad_to_multiple, zeroed

NORM_EPSILON = 1e-6


def norm_groups(*widths: int) -> int:
    """32 as in the papers; fewer where a width is narrow, so that a group has at least 4 channels."""
    return math.gcd(32, *(width // 4 for width in widths))


class Attention(nn.Module):
    """One head over all positions."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, width, NORM_EPSILON)
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.project = zeroed(nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        tokens = rearrange(self.norm(x), "n c h w -> n 1 (h w) c")
        mixed = F.scaled_dot_product_attention(self.query(tokens), self.key(tokens), self.value(tokens))
        return x + rearrange(self.project(mixed), "n 1 (h w) c -> n c h w", h=x.shape[2])


class ResidualBlock(Block):
    """Two convolutions with the embedding added between them, and then attention if asked for."""

    def __init__(
        self, inputs: int, width: int, embedding_width: int, groups: int, dropout: float, attend: bool
    ) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(groups, inputs, NORM_EPSILON), nn.Conv2d(inputs, width, 3, padding=1)
        self.shift = nn.Linear(embedding_width, width)
        self.norm2 = nn.GroupNorm(groups, width, NORM_EPSILON)
        self.dropout = nn.Dropout(dropout)
        self.conv2 = zeroed(nn.Conv2d(width, width, 3, padding=1))
        self.shortcut = nn.Conv2d(inputs, width, 1) if inputs != width else nn.Identity()
        self.attention = Attention(width, groups) if attend else nn.Identity()

    def compute(self, x: Tensor, embedding: Tensor) -> Tensor:
        branch = self.conv1(F.silu(self.norm1(x))) + self.shift(embedding)[:, :, None, None]
        return self.attention(self.shortcut(x) + self.conv2(self.dropout(F.silu(self.norm2(branch)))))


class DdpmUNet(nn.Module):
    def __init__(
        self,
        shape: tuple[int, int, int],
        classes: int,
        views: int,
        widths: Sequence[int],
        res_blocks: int,
        attention_stages: Sequence[int],
        dropout: float,
    ) -> None:
        super().__init__()
        self.multiple, self.groups = 2 ** (len(widths) - 1), norm_groups(*widths)

        def block(inputs: int, width: int, attend: bool) -> ResidualBlock:
            return ResidualBlock(inputs, width, 4 * widths[0], self.groups, dropout, attend)

        self.stem = nn.Conv2d(views * shape[0], widths[0], 3, padding=1)
        self.embedding = Embedding(widths[0], 4 * widths[0], classes)
        self.encoder, self.down = nn.ModuleList(), nn.ModuleList()
        skips = [widths[0]]  # the width of everything that the decoder will join, in the order it is made
        for stage, width in enumerate(widths):
            inputs = [skips[-1], *[width] * (res_blocks - 1)]
            self.encoder.append(nn.ModuleList(block(each, width, stage in attention_stages) for each in inputs))
            skips += [width] * res_blocks
            if stage < len(widths) - 1:
                self.down.append(nn.Conv2d(width, width, 3, stride=2))
                skips.append(width)
        self.middle = nn.ModuleList(block(widths[-1], widths[-1], attend) for attend in (True, False))
        self.decoder, self.up = nn.ModuleList(), nn.ModuleList()
        for stage, width in reversed(list(enumerate(widths))):
            inputs = [widths[min(stage + 1, len(widths) - 1)], *[width] * res_blocks]
            self.decoder.append(
                nn.ModuleList(block(each + skips.pop(), width, stage in attention_stages) for each in inputs)
            )
            if stage > 0:
                self.up.append(nn.Conv2d(width, width, 3, padding=1))
        self.norm = nn.GroupNorm(self.groups, widths[0], NORM_EPSILON)
        self.head = zeroed(nn.Conv2d(widths[0], shape[0], 3, padding=1))

    def forward(self, images: Tensor, time: Tensor, labels: Tensor | None = None) -> Tensor:
        embedding = self.embedding(time, labels)
        skips = [channels_last(self.stem(pad_to_multiple(images, self.multiple)))]
        for index, stage in enumerate(self.encoder):
            for block in stage.children():
                skips.append(block(skips[-1], embedding))
            if index < len(self.down):
                skips.append(self.down[index](F.pad(skips[-1], (0, 1, 0, 1))))  # TensorFlow's "same" padding
        x = skips[-1]
        for block in self.middle:
            x = block(x, embedding)
        for index, stage in enumerate(self.decoder):
            for block in stage.children():
                x = block(torch.cat([x, skips.pop()], dim=1), embedding)
            if index < len(self.up):
                x = self.up[index](F.interpolate(x, scale_factor=2))
        return self.head(F.silu(self.norm(x)))[..., : images.shape[2], : images.shape[3]]
