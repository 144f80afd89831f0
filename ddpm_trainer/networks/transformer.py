"""A diffusion transformer, after Peebles and Xie, 2022, arXiv 2212.09748."""

from collections.abc import Sequence

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ddpm_trainer.networks.layers import Embedding, TokenStack, modulated_norm, pad_to_multiple, zeroed


class Transformer(nn.Module):
    def __init__(
        self,
        shape: tuple[int, int, int],
        classes: int,
        views: int,
        widths: Sequence[int],
        patch_size: int,
        depth: int,
        dropout: float,
    ) -> None:
        super().__init__()
        (channels, height, width), (token_width,) = shape, widths
        self.patch_size = patch_size
        self.stem = nn.Conv2d(views * channels, token_width, patch_size, stride=patch_size)
        self.embedding = Embedding(64, token_width, classes)
        size = (-(-height // patch_size), -(-width // patch_size))
        self.stack = TokenStack(size, token_width, token_width, depth, "attention", dropout)
        self.modulation = zeroed(nn.Linear(token_width, 2 * token_width))
        # A patch may hold more values than a token, and near pure noise the target is mostly the input itself.
        self.passthrough = zeroed(nn.Linear(token_width, channels))
        self.head = zeroed(nn.Linear(token_width, channels * patch_size**2))

    def forward(self, images: Tensor, time: Tensor, labels: Tensor | None = None) -> Tensor:
        embedding = self.embedding(time, labels)
        x = self.stack(self.stem(pad_to_multiple(images, self.patch_size)), embedding)
        patches = self.head(modulated_norm(rearrange(x, "n c h w -> n (h w) c"), self.modulation(embedding)))
        output = F.pixel_shuffle(rearrange(patches, "n (h w) c -> n c h w", h=x.shape[2]), self.patch_size)
        output = output[..., : images.shape[2], : images.shape[3]]
        return output + self.passthrough(embedding)[..., None, None] * images[:, : output.shape[1]]
