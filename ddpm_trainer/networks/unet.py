"""The default network: a U-Net that does little at full resolution, with token blocks at the bottom."""

from collections.abc import Sequence
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from ddpm_trainer.networks.layers import (
    Block,
    Embedding,
    TokenStack,
    channels_last,
    modulated_norm,
    pad_to_multiple,
    zeroed,
)

_NORMALISED_FROM = 48  # in a narrower stage, a norm takes more time than it gains


class ResidualBlock(Block):
    """A 3x3 convolution, gated by each position's own channels (after Shazeer, 2020, arXiv 2002.05202).

    The gate has a ceiling: without a norm, each block would square what the last one gave, and a run can blow up.
    """

    def __init__(self, width: int, embedding_width: int, dropout: float) -> None:
        super().__init__()
        self.normalise = width >= _NORMALISED_FROM
        self.modulation = zeroed(nn.Linear(embedding_width, 2 * width))
        self.gate, self.value = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 3, padding=1)
        self.dropout = nn.Dropout(dropout)
        self.contract = zeroed(nn.Conv2d(width, width, 1))

    def compute(self, x: Tensor, embedding: Tensor) -> Tensor:
        shown = modulated_norm(x.movedim(1, 3), self.modulation(embedding), self.normalise).movedim(3, 1)
        return x + self.contract(self.dropout(F.relu6(self.gate(shown)) * self.value(shown)))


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
        views: int,
        widths: Sequence[int],
        patch_size: int,
        res_blocks: int,
        depth: int,
        token_mixer: str,
        dropout: float,
    ) -> None:
        super().__init__()
        channels, height, width = shape
        self.patch_size, self.multiple = patch_size, patch_size * 2 ** (len(widths) - 1)
        embedding_width = max(widths)

        def stage(index: int, wanted: bool = True) -> Stage:
            has_tokens = depth > 0 and index == len(widths) - 1
            count = res_blocks if wanted and not has_tokens else 0
            return Stage(ResidualBlock(widths[index], embedding_width, dropout) for _ in range(count))

        overlap = (patch_size + 1) // 2  # with the neighbouring patches, which hides the seams
        self.stem = nn.Conv2d(views * channels, widths[0], patch_size + 2 * overlap, patch_size, overlap)
        self.embedding = Embedding(64, embedding_width, classes)
        # Single pixels are dear, and get blocks only on the way up.
        self.encoder = nn.ModuleList(stage(index, index > 0 or patch_size > 1) for index in range(len(widths)))
        self.down = nn.ModuleList(nn.Conv2d(fine, coarse, 2, stride=2) for fine, coarse in pairwise(widths))
        bottom = (-(-height // self.multiple), -(-width // self.multiple))
        self.middle = TokenStack(bottom, widths[-1], embedding_width, depth, token_mixer, dropout)
        self.up = nn.ModuleList(nn.Conv2d(coarse, 4 * fine, 1) for fine, coarse in pairwise(widths))
        self.decoder = nn.ModuleList(map(stage, range(len(widths))))
        # Near pure noise the target is mostly the input itself, which a narrow stage cannot carry whole.
        self.passthrough = zeroed(nn.Linear(embedding_width, channels))
        self.head = zeroed(nn.Conv2d(widths[0], channels * patch_size**2, 3, padding=1))

    def forward(self, images: Tensor, time: Tensor, labels: Tensor | None = None) -> Tensor:
        embedding = self.embedding(time, labels)
        x = channels_last(self.stem(channels_last(pad_to_multiple(images, self.multiple))))
        x, skips = self.encoder[0](x, embedding), []
        for index, down in enumerate(self.down):
            skips.append(x)
            x = self.encoder[index + 1](down(x), embedding)
        x = self.decoder[-1](self.middle(x, embedding), embedding)
        for index in reversed(range(len(self.up))):
            x = self.decoder[index](F.pixel_shuffle(self.up[index](x), 2) + skips.pop(), embedding)
        output = F.pixel_shuffle(self.head(x), self.patch_size)[..., : images.shape[2], : images.shape[3]]
        return output + self.passthrough(embedding)[..., None, None] * images[:, : output.shape[1]]
