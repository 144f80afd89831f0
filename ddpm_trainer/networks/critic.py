"""A light critic that tells real images from estimates by a frozen network's features.

Judging features in place of pixels is from Projected GAN (Sauer et al., 2021, arXiv 2111.01007).
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from ddpm_trainer.networks.layers import pad_to_multiple

_WIDTH = 48
_FINEST_STRIDE = 8  # pixels to a side of one logit
_LEAK = 0.2


class Critic(nn.Module):
    """A head for each feature map. The maps have these numbers of channels, and these strides in pixels."""

    def __init__(self, widths: Sequence[int], strides: Sequence[int]) -> None:
        super().__init__()
        patch_sizes = [max(1, _FINEST_STRIDE // stride) for stride in strides]
        self.heads = nn.ModuleList(map(_Head, widths, patch_sizes))

    def forward(self, maps: Sequence[Tensor], sigma: Tensor) -> list[Tensor]:
        """Return each map's logits for "real", [n, positions]. [n] `sigma` is the noise that an estimate came from."""
        return [head(features, sigma) for head, features in zip(self.heads, maps, strict=True)]


class _Head(nn.Module):
    """Gives a logit for each patch of one map, from that patch and its neighbours."""

    def __init__(self, channels: int, patch_size: int) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.gain = channels**0.5  # takes a vector of unit length to values of unit size
        self.embed = nn.Conv2d(channels, _WIDTH, patch_size, patch_size, bias=False)
        self.noise_level = nn.Linear(1, _WIDTH)
        self.mix = nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1)
        self.logit = nn.Conv2d(_WIDTH, 1, 1)

    def forward(self, features: Tensor, sigma: Tensor) -> Tensor:
        x = self.gain * self.embed(pad_to_multiple(features, self.patch_size))
        x = F.leaky_relu(x + self.noise_level(2 * sigma[:, None] - 1)[..., None, None], _LEAK)
        x = x + F.leaky_relu(self.mix(x), _LEAK)
        return self.logit(x).flatten(1).float()
