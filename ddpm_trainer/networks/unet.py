"""The default network: a U-Net that does little at full resolution, with token blocks at the bottom."""

from collections.abc import Sequence
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from ddpm_trainer.config.networks import NetworkOptions
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.networks.early_head import EarlyHead
from ddpm_trainer.networks.layers import (
    TIME_FEATURES,
    Block,
    Embedding,
    Modulation,
    NetworkShape,
    TokenStack,
    channels_last,
    crop_like,
    modulated_norm,
    modulations,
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
        self.gate = nn.Conv2d(width, width, 1)
        self.value = nn.Conv2d(width, width, 3, padding=1)
        self.dropout = nn.Dropout(dropout)
        self.contract = zeroed(nn.Conv2d(width, width, 1))

    def compute(self, x: Tensor, embedding: Sequence[Modulation]) -> Tensor:
        (modulation,) = embedding
        modulated = modulated_norm(x.movedim(1, 3), modulation, normalise=self.normalise).movedim(3, 1)
        return x + self.contract(self.dropout(F.relu6(self.gate(modulated)) * self.value(modulated)))


class Stage(nn.ModuleList):
    """The blocks at one resolution, on the way down or on the way up. There may be none."""

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        of_blocks = modulations([block.modulation for block in self], embedding, x.shape[1])
        for block, own in zip(self, of_blocks, strict=True):
            x = block(x, own)
        return x


class UNet(nn.Module):
    """A U-Net whose stage 0 has one position per patch, and whose later stages each halve the sides.

    Skips are added, not joined.
    """

    def __init__(self, spec: NetworkOptions, shape: NetworkShape) -> None:
        super().__init__()
        widths, patch_size = spec.widths, spec.patch_size
        self.patch_size = patch_size
        self.multiple = patch_size * 2 ** (len(widths) - 1)
        embedding_width = max(widths)

        def stage(index: int, *, going_down: bool) -> Stage:
            has_tokens = spec.depth > 0 and index == len(widths) - 1  # which take the place of convolutions
            on_single_pixels = index == 0 and patch_size == 1  # which are dear, and get blocks only on the way up
            blocks = 0 if has_tokens or (on_single_pixels and going_down) else spec.res_blocks
            return Stage(ResidualBlock(widths[index], embedding_width, spec.dropout) for _ in range(blocks))

        overlap = (patch_size + 1) // 2  # with the neighbouring patches, which hides the seams
        self.stem = nn.Conv2d(shape.in_channels, widths[0], patch_size + 2 * overlap, patch_size, overlap)
        self.embedding = Embedding(TIME_FEATURES, embedding_width, shape)
        self.encoder = nn.ModuleList(stage(index, going_down=True) for index in range(len(widths)))
        self.down = nn.ModuleList(nn.Conv2d(fine, coarse, 2, stride=2) for fine, coarse in pairwise(widths))
        grid = shape.grid(self.multiple)
        self.middle = TokenStack(grid, widths[-1], embedding_width, spec.depth, spec.token_mixer, spec.dropout)
        self.up = nn.ModuleList(nn.Conv2d(coarse, 4 * fine, 1) for fine, coarse in pairwise(widths))  # to 2 x 2
        self.decoder = nn.ModuleList(stage(index, going_down=False) for index in range(len(widths)))
        self.early_head = None
        if spec.early_head:  # before `head`, since Muon leaves the last layer to AdamW
            self.early_head = EarlyHead(widths[-1], embedding_width, shape.out_channels, self.multiple)
        # Near pure noise the target is mostly the input itself, which a narrow stage cannot carry whole.
        self.passthrough = zeroed(nn.Linear(embedding_width, shape.out_channels))
        self.head = zeroed(nn.Conv2d(widths[0], shape.out_channels * patch_size**2, 3, padding=1))

    def forward(self, images: Tensor, time: Tensor, condition: Condition) -> Tensor:
        embedding = self.embedding(time, condition)
        x = channels_last(self.stem(channels_last(pad_to_multiple(images, self.multiple))))
        x = self.encoder[0](x, embedding)
        skips = []
        for index, down in enumerate(self.down):
            skips.append(x)
            x = self.encoder[index + 1](down(x), embedding)
        trace: list[Tensor] | None = [] if self.early_head else None
        x = self.decoder[-1](self.middle(x, embedding, trace), embedding)
        for index in reversed(range(len(self.up))):
            x = self.decoder[index](F.pixel_shuffle(self.up[index](x), 2) + skips.pop(), embedding)
        output = crop_like(F.pixel_shuffle(self.head(x), self.patch_size), images)
        output = output + self.passthrough(embedding)[..., None, None] * images[:, : output.shape[1]]
        return self.early_head(output, trace, embedding, images) if self.early_head else output
