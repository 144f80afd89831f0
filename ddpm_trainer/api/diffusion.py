"""`Diffusion`: our objectives, losses and samplers around a user's network. `load` can take such a network too."""

import os
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ddpm_trainer.api.images import Images
from ddpm_trainer.config.given import own_model
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.randomness import keeping_globals
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.codecs import Identity
from ddpm_trainer.models.conditioning import build_conditioner
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.own_network import OwnBackbone
from ddpm_trainer.models.perceptual import without_auxiliaries
from ddpm_trainer.pretrained.pipelines import ready_to_sample
from ddpm_trainer.storage.checkpoints import load_weights, settings_of, weights_of
from ddpm_trainer.storage.run_folder import open_for_use
from ddpm_trainer.weights.build import compose_model
from ddpm_trainer.weights.load import open_model
from ddpm_trainer.weights.places import Whereabouts


class Diffusion(DiffusionModel):
    """A diffusion model of `data`, around a network whose `forward(x, t)` returns a tensor of the images' shape.

    `data` is an `Images`, or anything that one is made from. `settings` are the flags of the objective, the sampler,
    the perceptual losses and the mixture, with underscores. Of all that it has, only `network` and `sample` are public.
    """

    def __init__(self, network: nn.Module, data: Any, **settings: Any) -> None:
        _refuse_other_things(network)
        images = data if isinstance(data, Images) else Images(data)
        model = _around(network, own_model(settings, type(network).__name__, images._read.dataset.spec))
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
    network: nn.Module | None = None,
    base: str | os.PathLike[str] | None = None,
    base_config: str | os.PathLike[str] | None = None,
    vae: str | os.PathLike[str] | None = None,
) -> DiffusionModel:
    """Return a model to call `sample` on. `ema=False` takes a checkpoint's live weights in place of their EMA.

    For a run of `Diffusion`, give a `network` like the one that it trained. The run's weights are loaded into that.
    `base`, `base_config` and `vae` say where your copies are of what a fine-tune or a model in latents was trained on.
    """
    base, base_config, vae = (os.fspath(place) if place else None for place in (base, base_config, vae))
    if network is None:
        with keeping_globals():  # building a network draws weights
            opened = open_model(os.fspath(source), ema=ema, where=Whereabouts(base, base_config, vae))
            return ready_to_sample(opened.model, device)
    if base or base_config or vae:
        raise TrainerError("A run of Diffusion has no base model and no autoencoder, so give only its network.")
    _refuse_other_things(network)
    path, checkpoint = open_for_use(Path(source).expanduser())
    settings = settings_of(checkpoint)
    if ModelSpec(settings).kind != "own-network":
        raise TrainerError(f"{path} was not trained by Diffusion, so it takes no network.")
    model = _around(network, ModelSpec.of(settings))
    load_weights(model, without_auxiliaries(weights_of(checkpoint, ema=ema)), path)
    return model.eval().to(device)


def _refuse_other_things(network: object) -> None:
    if not isinstance(network, nn.Module):
        raise TrainerError(f"The network must be an nn.Module that has been built, not {network!r:.80}.")


def _around(network: nn.Module, spec: ModelSpec) -> DiffusionModel:
    input_channels = build_conditioner(spec).input_channels
    return compose_model(spec, Identity(), lambda shape: OwnBackbone(network, shape, input_channels))
