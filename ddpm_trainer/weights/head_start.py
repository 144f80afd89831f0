"""Beginning a new run from the network that comes with the package, at any image size, in grey or in colour."""

from pathlib import Path

import torch
from einops import reduce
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
_NEW_EMBEDDINGS = [f"network.embedding.{layer}.weight" for layer in ("labels", "warps", "hidden_classes")]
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
    if model.spec.image.channels == 1:
        weights |= _for_grey(weights)
    for name, parameter in model.named_parameters():
        if name in weights:
            parameter.copy_(weights[name])
        elif name in _NEW_EMBEDDINGS:
            parameter.mul_(_NEW_EMBEDDING_SCALE)


def _for_grey(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the outer layers as they act on an image of three equal colours, whose three outputs are averaged."""
    stem = "network.stem.weight"
    outputs = [f"network.{layer}.{kind}" for layer in ("head", "passthrough") for kind in ("weight", "bias")]
    return {stem: reduce(weights[stem], "out (view colour) h w -> out view h w", "sum", colour=_COLOURS)} | {
        name: reduce(weights[name], "(colour each) ... -> each ...", "mean", colour=_COLOURS) for name in outputs
    }
