"""Beginning a new run from the network that comes with the package, at any image size, in grey or in colour."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from ddpm_trainer.config import head_start
from ddpm_trainer.core.text import hash_of_bytes
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.mixture_residual import VIEWS
from ddpm_trainer.networks.layers import NetworkShape
from ddpm_trainer.weights.build import build_network, resize_like

FILE = Path(__file__).parent / "bundled/head-start.safetensors"
"""A network, with the critic and the projector that it was trained beside, in fp16."""

_COLOURS = 3
_NEW_EMBEDDINGS = [f"network.embedding.{layer}.weight" for layer in ("labels", "hidden_classes", "warps")]
_NEW_EMBEDDING_SCALE = 0.3  # at full size they would drown the time, which the network has learnt to read


def fingerprint() -> str:
    return hash_of_bytes([FILE.read_bytes()])


@torch.no_grad()
def take_head_start(model: DiffusionModel) -> None:
    """Load what a new model shares with the head start. Its mixture, its classes and its warps stay its own."""
    weights = {name: tensor.float() for name, tensor in load_file(FILE).items()}
    shape = NetworkShape(VIEWS * _COLOURS, _COLOURS, head_start.SIDE, head_start.SIDE, classes=0)
    network = build_network(model.spec.network, shape)
    network.load_state_dict({name: weights[f"network.{name}"] for name in network.state_dict()})
    resize_like(network, model.network)
    weights |= network.state_dict(prefix="network.")
    weights |= _for_channels(weights, model.spec.image.channels, model.spec.image.shape[0])
    for name, parameter in model.named_parameters():
        if name in weights:
            parameter.copy_(weights[name])
        elif name in _NEW_EMBEDDINGS:
            parameter.mul_(_NEW_EMBEDDING_SCALE)


def _for_channels(weights: dict[str, Tensor], channels: int, drawn: int) -> dict[str, Tensor]:
    """Return the outer layers for images of that many channels.

    Grey acts as three equal colours, whose outputs are averaged. A mask begins with zeros.
    """
    shown = torch.ones(_COLOURS, 1) if channels == 1 else torch.eye(_COLOURS)  # [colours, channels]
    shown = torch.cat([shown, torch.zeros(_COLOURS, drawn - channels)], dim=1)
    taken = shown / shown.sum(0).clamp(min=1)
    stem = "network.stem.weight"
    outputs = [f"network.{layer}.{kind}" for layer in ("head", "passthrough") for kind in ("weight", "bias")]
    by_view = weights[stem].unflatten(1, (VIEWS, _COLOURS))
    return {stem: torch.einsum("ovchw,cd->ovdhw", by_view, shown).flatten(1, 2)} | {
        name: torch.einsum("c...,cd->d...", weights[name].unflatten(0, (_COLOURS, -1)), taken).flatten(0, 1)
        for name in outputs
    }
