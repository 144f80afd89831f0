"""A diffusion transformer, after Peebles and Xie, 2022, arXiv 2212.09748."""

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ddpm_trainer.config.networks import NetworkOptions
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.networks.early_head import EarlyHead
from ddpm_trainer.networks.layers import (
    TIME_FEATURES,
    Embedding,
    NetworkShape,
    TokenStack,
    crop_like,
    modulated_norm,
    modulations,
    pad_to_multiple,
    zeroed,
)


class Transformer(nn.Module):
    """Attention blocks over one token for each patch."""

    def __init__(self, spec: NetworkOptions, shape: NetworkShape) -> None:
        super().__init__()
        (width,) = spec.widths
        self.patch_size = spec.patch_size
        self.stem = nn.Conv2d(shape.in_channels, width, spec.patch_size, stride=spec.patch_size)
        self.embedding = Embedding(TIME_FEATURES, width, shape)
        self.stack = TokenStack(shape.grid(spec.patch_size), width, width, spec.depth, "attention", spec.dropout)
        self.early_head = EarlyHead(width, width, shape.out_channels, spec.patch_size) if spec.early_head else None
        self.modulation = zeroed(nn.Linear(width, 2 * width))
        # A patch may hold more values than a token, and near pure noise the target is mostly the input itself.
        self.passthrough = zeroed(nn.Linear(width, shape.out_channels))
        self.head = zeroed(nn.Linear(width, shape.out_channels * spec.patch_size**2))

    def forward(self, images: Tensor, time: Tensor, condition: Condition) -> Tensor:
        embedding = self.embedding(time, condition)
        trace: list[Tensor] | None = [] if self.early_head else None
        x = self.stack(self.stem(pad_to_multiple(images, self.patch_size)), embedding, trace)
        [[modulation]] = modulations([self.modulation], embedding, x.shape[1])
        patches = self.head(modulated_norm(rearrange(x, "n c h w -> n (h w) c"), modulation))
        patches = rearrange(patches, "n (h w) c -> n c h w", h=x.shape[2])
        output = crop_like(F.pixel_shuffle(patches, self.patch_size), images)
        output = output + self.passthrough(embedding)[..., None, None] * images[:, : output.shape[1]]
        return self.early_head(output, trace, embedding, images) if self.early_head else output
