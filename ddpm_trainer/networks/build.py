"""Building one of our own networks from its spec."""

from torch import nn

from ddpm_trainer.config.networks import DdpmUNetSpec, NetworkSpec, TransformerSpec, UNetSpec
from ddpm_trainer.networks.ddpm_unet import DdpmUNet
from ddpm_trainer.networks.layers import Block, NetworkShape
from ddpm_trainer.networks.transformer import Transformer
from ddpm_trainer.networks.unet import UNet


def build_network(spec: NetworkSpec, shape: NetworkShape) -> nn.Module:
    """Return a module whose `forward(images, time, condition)` gives images of the same height and width."""
    network: nn.Module
    match spec:
        case UNetSpec():
            network = UNet(spec, shape)
        case DdpmUNetSpec():
            network = DdpmUNet(spec, shape)
        case TransformerSpec():
            network = Transformer(spec, shape)
    for module in network.modules():
        if isinstance(module, Block):
            module.recompute = spec.activation_checkpointing
    return network
