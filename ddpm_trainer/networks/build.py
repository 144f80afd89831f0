from torch import nn

from ddpm_trainer.config.networks import NetworkSettings
from ddpm_trainer.networks.ddpm_unet import DdpmUNet
from ddpm_trainer.networks.layers import Block
from ddpm_trainer.networks.transformer import Transformer
from ddpm_trainer.networks.unet import UNet

_NETWORKS = {"unet": UNet, "ddpm-unet": DdpmUNet, "transformer": Transformer}


def build_network(settings: NetworkSettings, shape: tuple[int, int, int], classes: int) -> nn.Module:
    """From completed settings, for images of (channels, height, width). Each network pads odd sizes itself.

    With a mixture, the input is three views of the image, joined along the channels.
    """
    others = {"network", "mixture_clusters", "mixture_first", "activation_checkpointing"}
    sizes = settings.model_dump(exclude_none=True, exclude=others)
    network = _NETWORKS[settings.network](shape, classes, 3 if settings.mixture_clusters else 1, **sizes)
    for module in network.modules():
        if isinstance(module, Block):
            module.recompute = settings.activation_checkpointing
    return network
