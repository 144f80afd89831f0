"""The early feature maps of a frozen ResNet-18, in which images are compared as people would compare them."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ddpm_trainer.networks.layers import channels_last

MAP_WIDTHS = (64, 64, 128, 256)
MAP_STRIDES = (2, 4, 8, 16)
"""The pixels to a side of one position, in each map."""

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_EPSILON = 1e-6


class ResNetFeatures(nn.Module):
    """A ResNet-18's stem and its first three stages. `weights` are the whole network's, under torchvision's names."""

    mean: Tensor
    std: Tensor

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        from torchvision.models import resnet18  # a slow import, which models without these losses are spared

        super().__init__()
        with torch.device("meta"):  # so that no random weights are drawn
            resnet = resnet18()
        resnet.load_state_dict(weights, assign=True)
        _fold_batch_norms(resnet.float().eval())
        self.stages = nn.ModuleList(
            [
                nn.Sequential(resnet.conv1, resnet.relu),
                nn.Sequential(resnet.maxpool, resnet.layer1),
                resnet.layer2,
                resnet.layer3,
            ]
        )
        self.register_buffer("mean", torch.tensor(_IMAGENET_MEAN)[:, None, None])
        self.register_buffer("std", torch.tensor(_IMAGENET_STD)[:, None, None])
        self.requires_grad_(requires_grad=False).eval()

    def with_dtype(self, dtype: torch.dtype) -> Self:
        """Keep the weights as the convolutions will take them, so that they are not converted at every step."""
        self.stages.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the maps of [n, 3, height, width] in -1..1, with each position's vector scaled to unit length.

        That scaling is LPIPS's (Zhang et al., 2018, arXiv 1801.03924).
        """
        x = channels_last((images / 2 + 0.5 - self.mean) / self.std)
        maps = []
        for stage in self.stages:
            x = stage(x)
            maps.append(x * (x.square().sum(1, keepdim=True) + _EPSILON).rsqrt())
        return maps


def _fold_batch_norms(network: nn.Module) -> None:
    """Fold each batch norm into the convolution that was registered just before it, which saves a pass over memory."""
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
