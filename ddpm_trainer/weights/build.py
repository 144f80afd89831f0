"""Composing a model from its spec, by itself or on top of a base model."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ddpm_trainer.config.inheritance import must_be_stretched
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.networks import NetworkOptions
from ddpm_trainer.core.batch import ANY_CLASS
from ddpm_trainer.core.randomness import Purpose, seed_globals
from ddpm_trainer.data import warps
from ddpm_trainer.diffusion.mixture import Mixture
from ddpm_trainer.diffusion.objectives import build_objective
from ddpm_trainer.diffusion.regression import Regression
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models import input_residual, mixture_residual
from ddpm_trainer.models.backbones import Backbone, NetworkBackbone
from ddpm_trainer.models.codecs import Codec, Identity, StandardisedLatents
from ddpm_trainer.models.conditioning import build_conditioner
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.hidden_classes import NearestCentre
from ddpm_trainer.models.input_residual import InputResidual
from ddpm_trainer.models.mixture_residual import MixtureResidual
from ddpm_trainer.models.own_network import OwnBackbone, OwnNetwork
from ddpm_trainer.models.perceptual import FrozenFeatures, perceptual_terms
from ddpm_trainer.networks.ddpm_unet import DdpmUNet
from ddpm_trainer.networks.layers import Block, NetworkShape, SpatialGate, TokenStack
from ddpm_trainer.networks.resnet import ResNetFeatures
from ddpm_trainer.networks.transformer import Transformer
from ddpm_trainer.networks.unet import UNet
from ddpm_trainer.pretrained.autoencoders import FoundAutoencoder, open_autoencoder
from ddpm_trainer.pretrained.families.base import PipelineBackbone
from ddpm_trainer.pretrained.lora import add_lora
from ddpm_trainer.pretrained.pipelines import build_fine_tune
from ddpm_trainer.storage.checkpoints import load_weights

_NETWORKS = {"unet": UNet, "ddpm-unet": DdpmUNet, "transformer": Transformer}

Grid = tuple[int, int]


def build_model(
    spec: ModelSpec,
    base: DiffusionModel | None = None,
    seed: int = 0,
    autoencoder: FoundAutoencoder | None = None,
    network: OwnNetwork | None = None,
) -> DiffusionModel:
    """Return a model with its base's weights, and otherwise with new ones from the seed.

    The modules of `base` are taken over or changed, so the caller must not use it afterwards. A caller that
    has the spec's `autoencoder` open already may give it. A user's `network` takes the place of ours.
    """
    if base and isinstance(base.backbone, PipelineBackbone):
        model = build_fine_tune(base.backbone.family, spec)
        seed_globals(seed, Purpose.INITIALISE)
    else:
        codec = _build_codec(spec, autoencoder)
        seed_globals(seed, Purpose.INITIALISE)  # only now, since building an autoencoder may draw weights
        model = _compose(spec, codec, network)
        if base:
            _take_weights(model, base)
    if spec.lora:
        add_lora(model, spec.lora)
    return model


def build_network(options: NetworkOptions, shape: NetworkShape) -> nn.Module:
    """Return a module whose `forward(images, time, condition)` gives images of the same height and width."""
    network = _NETWORKS[options.network](options, shape)
    for module in network.modules():
        if isinstance(module, Block):
            module.recompute = options.activation_checkpointing
    return network


def add_perceptual_losses(model: DiffusionModel, features: ResNetFeatures, seed: int) -> DiffusionModel:
    """Return the model with the perceptual losses of its spec. Its auxiliary modules come from the seed."""
    assert model.spec.perceptual is not None
    seed_globals(seed, Purpose.INITIALISE_CRITIC)
    shared = FrozenFeatures(features, model.spec.perceptual)
    terms, classes = perceptual_terms(model.spec.perceptual, shared, model.network), model.conditioner.hidden_classes
    return model.with_terms(terms, NearestCentre(classes, shared) if classes else None)


def _build_codec(spec: ModelSpec, found: FoundAutoencoder | None) -> Codec:
    if (wanted := spec.autoencoder) is None:
        return Identity()
    found = found or open_autoencoder(wanted.vae, wanted.vae_revision, wanted.vae_fingerprint)
    return StandardisedLatents(found.network, wanted)


def _compose(spec: ModelSpec, codec: Codec, own: OwnNetwork | None) -> DiffusionModel:
    """Return a model around one of our own networks, or a user's."""
    conditioner = build_conditioner(spec)
    objective = build_objective(spec.objective)

    channels, height, width = noise_shape = codec.encoded_shape(spec.image.shape)
    classes = len(spec.conditioning.classes)
    has_regression = spec.conditioning.inputs is not None and spec.kind == "network"
    views = mixture_residual.VIEWS if spec.mixture else input_residual.VIEWS if has_regression else 1
    in_channels = views * channels + conditioner.input_channels
    warp_labels = warps.LABELS if spec.conditioning.augment else 0
    hidden_classes = spec.conditioning.hidden_classes
    shape = NetworkShape(in_channels, channels, height, width, classes, warp_labels, hidden_classes)
    if own is None:
        backbone: Backbone = NetworkBackbone(build_network(spec.network, shape))
    else:
        backbone = OwnBackbone(own, shape, conditioner.input_channels)
    if spec.mixture:
        mixture = Mixture(math.prod(noise_shape), spec.mixture.mixture_clusters, classes, hidden_classes)
        backbone = MixtureResidual(backbone, mixture, objective, spec.mixture)
    elif has_regression:
        backbone = InputResidual(backbone, Regression(conditioner.input_channels, channels), objective)
    return DiffusionModel(spec, backbone, objective, codec, conditioner)


def _take_weights(model: DiffusionModel, base: DiffusionModel) -> None:
    """Load a base's weights, at the model's image size. A class that the base does not know begins as "any class"."""
    classes, base_classes = model.spec.conditioning.classes, base.spec.conditioning.classes
    if classes != base_classes:
        if model.spec.lora:
            raise TrainerError(
                "LoRA leaves the class embeddings frozen, so the data must have the base model's classes."
            )
        known = {name: class_id for class_id, name in enumerate(base_classes)}
        base.backbone.select_classes([known.get(name, ANY_CLASS) for name in classes])
    assert model.spec.base is not None
    whole = model.with_spec(model.spec.but(lora_rank=None))  # whose state is every tensor, frozen or not
    new_parts = [".warps."] if not (model.spec.conditioning.augment and base.spec.conditioning.augment) else []
    new_parts.append("hidden_classes")  # without which the network draws any kind
    if must_be_stretched(base.spec, model.spec.image.image_size):
        resize_like(base.network, model.network)
        new_parts.append("mixture.")  # which is fitted again

    def is_new(name: str) -> bool:
        return any(part in name for part in new_parts)

    weights = {name: tensor for name, tensor in base.state_dict().items() if not is_new(name)}
    weights |= {name: tensor for name, tensor in whole.state_dict().items() if is_new(name)}
    load_weights(whole, weights, f"With these settings, {model.spec.base.base}")


@torch.no_grad()
def resize_like(network: nn.Module, other: nn.Module) -> None:
    """Stretch the weights that `network` has for each position over the tokens of `other`. The rest fit any size."""
    for stack, wanted in zip(_stacks(network), _stacks(other), strict=True):
        old, new = stack.grid, wanted.grid
        stack.positions = nn.Parameter(_stretch(stack.positions.T, old, new).T.contiguous())
        for gate in (module for module in stack.modules() if isinstance(module, SpatialGate)):
            # [groups, to, from]. A token then sums over more others, each of which counts for less.
            weights = _stretch(_stretch(gate.weights, old, new).mT, old, new).mT
            gate.weights = nn.Parameter(weights.contiguous() * math.prod(old) / math.prod(new))
        stack.grid = new


def _stacks(network: nn.Module) -> list[TokenStack]:
    return [module for module in network.modules() if isinstance(module, TokenStack)]


def _stretch(values: Tensor, old: Grid, new: Grid) -> Tensor:
    """Return [..., positions] values on another grid."""
    maps = F.interpolate(values.reshape(-1, 1, *old), new, mode="bilinear", antialias=True)
    return rearrange(maps, "n 1 h w -> n (h w)").unflatten(0, values.shape[:-1])
