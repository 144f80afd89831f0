"""A second output from the first token blocks, for internal guidance (arXiv 2512.24176)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ddpm_trainer.networks.layers import crop_like, modulated_norm, modulations, zeroed

_PARTS_OF_THE_DEPTH = 3  # the paper's head follows block 4 of 12, and one from block 6 on does harm


class EarlyHead(nn.Module):
    """Predicts the target from the first third of the token blocks. It is a weak model that costs no further pass."""

    def __init__(self, width: int, embedding_width: int, channels: int, stride: int) -> None:
        """`stride` is the pixels to a side of one token."""
        super().__init__()
        self.stride = stride
        self.modulation = zeroed(nn.Linear(embedding_width, 2 * width))
        self.passthrough = zeroed(nn.Linear(embedding_width, channels))
        self.patches = zeroed(nn.Linear(width, channels * stride**2))

    def forward(self, output: Tensor, trace: Sequence[Tensor], embedding: Tensor, images: Tensor) -> Tensor:
        """Return [2, n, channels, height, width]: the network's `output`, and then this head's.

        `trace` is that of a `TokenStack`, and `images` are the network's input.
        """
        tokens = trace[math.ceil((len(trace) - 1) / _PARTS_OF_THE_DEPTH)]
        [[modulation]] = modulations([self.modulation], embedding, tokens.shape[2])
        patches = self.patches(modulated_norm(tokens, modulation))
        patches = rearrange(patches, "n (h w) c -> n c h w", h=math.ceil(images.shape[2] / self.stride))
        early = crop_like(F.pixel_shuffle(patches, self.stride), images)
        early = early + self.passthrough(embedding)[..., None, None] * images[:, : early.shape[1]]
        return torch.stack([output, early])
