"""The U-Net of Ho, Jain and Abbeel, 2020, arXiv 2006.11239, appendix B.

It maps weight for weight onto diffusers' UNet2DModel; pretrained/convert.py has the names.
"""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ddpm_trainer.config.networks import NetworkOptions
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.networks.layers import (
    Block,
    Embedding,
    NetworkShape,
    channels_last,
    crop_like,
    pad_to_multiple,
    zeroed,
)

NORM_EPSILON = 1e-6

_MOST_NORM_GROUPS = 32  # as in the papers
_FEWEST_CHANNELS_IN_A_GROUP = 4
_EMBEDDING_IN_FIRST_WIDTHS = 4


def norm_groups(*widths: int) -> int:
    """Return the number of groups for every group norm, which is lower than usual where a width is narrow."""
    return math.gcd(_MOST_NORM_GROUPS, *(width // _FEWEST_CHANNELS_IN_A_GROUP for width in widths))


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
        self, inputs: int, width: int, embedding_width: int, groups: int, dropout: float, *, attend: bool
    ) -> None:
        super().__init__()
        self.norm1 = nn.GroupNorm(groups, inputs, NORM_EPSILON)
        self.conv1 = nn.Conv2d(inputs, width, 3, padding=1)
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
    """A U-Net of residual blocks, in which the decoder joins every output of the encoder to its own."""

    def __init__(self, spec: NetworkOptions, shape: NetworkShape) -> None:
        super().__init__()
        widths = spec.widths
        last_stage = len(widths) - 1
        embedding_width = _EMBEDDING_IN_FIRST_WIDTHS * widths[0]
        self.multiple = 2**last_stage
        self.groups = norm_groups(*widths)

        def block(inputs: int, width: int, *, attend: bool) -> ResidualBlock:
            return ResidualBlock(inputs, width, embedding_width, self.groups, spec.dropout, attend=attend)

        def stage(index: int, input_widths: list[int]) -> nn.ModuleList:
            attend = index in spec.attention_stages
            return nn.ModuleList(block(inputs, widths[index], attend=attend) for inputs in input_widths)

        self.stem = nn.Conv2d(shape.in_channels, widths[0], 3, padding=1)
        self.embedding = Embedding(widths[0], embedding_width, shape)

        self.encoder = nn.ModuleList()
        self.down = nn.ModuleList()
        skips = [widths[0]]  # the width of everything that the decoder will join, in the order it is made
        for index, width in enumerate(widths):
            self.encoder.append(stage(index, [skips[-1], *[width] * (spec.res_blocks - 1)]))
            skips += [width] * spec.res_blocks
            if index < last_stage:
                self.down.append(nn.Conv2d(width, width, 3, stride=2))
                skips.append(width)

        self.middle = nn.ModuleList(block(widths[-1], widths[-1], attend=attend) for attend in (True, False))

        self.decoder = nn.ModuleList()
        self.up = nn.ModuleList()
        for index, width in reversed(list(enumerate(widths))):
            from_below = [widths[min(index + 1, last_stage)], *[width] * spec.res_blocks]
            self.decoder.append(stage(index, [inputs + skips.pop() for inputs in from_below]))
            if index > 0:
                self.up.append(nn.Conv2d(width, width, 3, padding=1))

        self.norm = nn.GroupNorm(self.groups, widths[0], NORM_EPSILON)
        self.head = zeroed(nn.Conv2d(widths[0], shape.out_channels, 3, padding=1))

    def forward(self, images: Tensor, time: Tensor, condition: Condition) -> Tensor:
        embedding = self.embedding(time, condition)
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
        return crop_like(self.head(F.silu(self.norm(x))), images)
