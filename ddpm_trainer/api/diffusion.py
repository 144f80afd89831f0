"""`Diffusion`: our objectives, losses and samplers around a user's network. `load` can take such a network too."""

import os
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from ddpm_trainer.api.images import Images
from ddpm_trainer.config.given import own_model
from ddpm_trainer.core.randomness import keeping_globals
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.own_network import NetworkFile, OwnNetwork
from ddpm_trainer.pretrained.pipelines import ready_to_sample
from ddpm_trainer.weights.build import build_model
from ddpm_trainer.weights.load import open_model
from ddpm_trainer.weights.places import Whereabouts


class Diffusion(DiffusionModel):
    """A diffusion model of `data`, around a network whose `forward(x, t)` returns a tensor of the images' shape.

    `data` is an `Images`, or anything that one is made from. `settings` are the flags of the objective, the sampler,
    the perceptual losses and the mixture, with underscores. Of all that it has, only `network` and `sample` are public.
    """

    def __init__(self, network: nn.Module, data: Any, **settings: Any) -> None:
        _a_module(network)
        images = data if isinstance(data, Images) else Images(data)
        spec = own_model(settings, type(network).__name__, images._read.dataset.spec)
        with keeping_globals():  # building reseeds them
            model = build_model(spec, network=network)
        super().__init__(model.spec, model.backbone, model.objective, model.codec, model.conditioner)
        self._images = images

    @wraps(DiffusionModel.sample)
    def sample(self, *arguments: Any, **options: Any) -> Tensor:
        was_training = self.network.training
        try:
            return super(Diffusion, self.eval()).sample(*arguments, **options)
        finally:
            self.train(was_training)


def load(
    source: str | os.PathLike[str],
    *,
    ema: bool = True,
    device: str | torch.device = "cpu",
    network: nn.Module | str | None = None,
    base: str | os.PathLike[str] | None = None,
    base_config: str | os.PathLike[str] | None = None,
    vae: str | os.PathLike[str] | None = None,
) -> DiffusionModel:
    """Return a model to call `sample` on. `ema=False` takes a checkpoint's live weights in place of their EMA.

    A run or an export of your own `network` needs that: a module to load the weights into, or "FILE.py:CLASS".
    `base`, `base_config` and `vae` say where your copies are of what a fine-tune or a model in latents was trained on.
    """
    base, base_config, vae = (os.fspath(place) if place else None for place in (base, base_config, vae))
    networks: list[OwnNetwork] = []
    if network is not None:
        networks = [NetworkFile.named(network) if isinstance(network, str) else _a_module(network)]
    with keeping_globals():  # building a network draws weights
        opened = open_model(os.fspath(source), ema=ema, where=Whereabouts(base, base_config, vae), networks=networks)
    if networks and opened.model.spec.is_built_in:
        raise TrainerError(f"{opened.location} is not of a network of your own, so it takes no network.")
    return ready_to_sample(opened.model, device)


def _a_module(network: object) -> nn.Module:
    if not isinstance(network, nn.Module):
        raise TrainerError(f"The network must be an nn.Module that has been built, not {network!r:.80}.")
    return network
