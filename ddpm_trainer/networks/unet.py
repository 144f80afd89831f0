"""The default network: a U-Net that never works at full resolution, with a transformer at the bottom."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddpm_trainer.networks.layers import Block, Embedding, TokenStack, norm_groups, pad_to_multiple, zeroed


class ResidualBlock(Block):
    def __init__(self, width: int, embedding_width: int, dropout: float) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(norm_groups(width), width), nn.Conv2d(width, width, 3, padding=1)
        self.modulation = zeroed(nn.Linear(embedding_width, 2 * width))
        self.norm2 = nn.GroupNorm(norm_groups(width), width)
        self.dropout = nn.Dropout(dropout)
        self.conv2 = zeroed(nn.Conv2d(width, width, 3, padding=1))

    def compute(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[:, :, None, None].chunk(2, dim=1)
        branch = self.norm2(self.conv1(F.silu(self.norm1(x))))
        return x + self.conv2(self.dropout(F.silu(branch * (1 + scale) + shift)))


class Stage(nn.ModuleList):
    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        for block in self:
            x = block(x, embedding)
        return x


class UNet(nn.Module):
    """Stage 0 has one position per patch, and each later stage halves the sides. Skips are added, not joined."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        classes: int,
        widths: Sequence[int],
        patch_size: int,
        res_blocks: int,
        depth: int,
        dropout: float,
    ) -> None:
        super().__init__()
        channels, height, width = shape
        self.patch_size, self.multiple = patch_size, patch_size * 2 ** (len(widths) - 1)
        embedding_width = max(widths)

        def stage(stage_width: int) -> Stage:
            return Stage(ResidualBlock(stage_width, embedding_width, dropout) for _ in range(res_blocks))

        overlap = (patch_size + 1) // 2  # with the neighbouring patches, which hides the seams
        self.stem = nn.Conv2d(channels, widths[0], patch_size + 2 * overlap, patch_size, overlap)
        self.embedding = Embedding(64, embedding_width, classes)
        self.encoder = nn.ModuleList(map(stage, widths))
        self.down = nn.ModuleList(nn.Conv2d(fine, coarse, 2, stride=2) for fine, coarse in pairwise(widths))
        bottom = (-(-height // self.multiple), -(-width // self.multiple))
        self.middle = TokenStack(bottom, widths[-1], embedding_width, depth, dropout, expansion=2)
        self.up = nn.ModuleList(nn.Conv2d(coarse, 4 * fine, 1) for fine, coarse in pairwise(widths))
        self.decoder = nn.ModuleList(map(stage, widths))
        self.norm = nn.GroupNorm(norm_groups(widths[0]), widths[0])
        # Near pure noise the target is mostly the input itself, which a narrow stage cannot carry whole.
        self.passthrough = zeroed(nn.Linear(embedding_width, channels))
        self.head = zeroed(nn.Conv2d(widths[0], channels * patch_size**2, 3, padding=1))

    def forward(self, images: Tensor, time: Tensor, labels: Tensor | None = None) -> Tensor:
        embedding = self.embedding(time, labels)
        x = self.stem(pad_to_multiple(images, self.multiple)).contiguous(memory_format=torch.channels_last)
        x, skips = self.encoder[0](x, embedding), []
        for index, down in enumerate(self.down):
            skips.append(x)
            x = self.encoder[index + 1](down(x), embedding)
        x = self.decoder[-1](self.middle(x, embedding), embedding)
        for index in reversed(range(len(self.up))):
            x = self.decoder[index](F.pixel_shuffle(self.up[index](x), 2) + skips.pop(), embedding)
        output = F.pixel_shuffle(self.head(F.silu(self.norm(x))), self.patch_size)
        return output[..., : images.shape[2], : images.shape[3]] + self.passthrough(embedding)[..., None, None] * images
