"""Backbones: the part of a model that predicts the objective's target from noisy images."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.diffusion.objectives import Objective
from ddpm_trainer.networks.layers import Embedding


class Part:
    """A part of a diffusion model. It is not an nn.Module itself, but hands its modules to the model by name.

    So a tensor's name in a checkpoint does not depend on how the parts are nested or wrapped.
    """

    def modules(self) -> dict[str, nn.Module]:
        """Return all of its modules, by the names that prefix their tensors in checkpoints."""
        return {}

    def groups(self) -> dict[str, nn.Module]:
        """Return those that train, by the names of their parameter groups. The others stay in evaluation mode."""
        return {}


class NoisyImages(NamedTuple):
    """Noisy images at their noise levels, both as the process has them and as the objective shows them to a network."""

    noisy: Tensor
    """[n, channels, height, width]: alpha * clean + sigma * epsilon."""
    half_logsnr: Tensor
    """[n]"""
    network_input: Tensor
    """The noisy images, scaled by the objective."""
    time: Tensor
    """[n], about 0..1000."""


class Levels(NamedTuple):
    """The half log-SNRs of sampling, in two stages."""

    exact: list[float]
    """Of any first steps, at which the denoiser is exact and cheap. They take an accurate sampler of their own."""
    sampled: list[float]
    """Of the chosen sampler, which begins where those end."""


ClosedForm = Callable[[Tensor, Tensor, Condition], Tensor]
"""Noisy images, their half log-SNRs and their encoded condition -> the clean images."""


def split_heads(prediction: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the whole network's prediction and any early head's, from what a backbone has returned."""
    return (prediction[0], prediction[1]) if prediction.ndim == 5 else (prediction, None)


class Backbone(Part, ABC):
    """A network behind the one call that the rest of the model makes."""

    @abstractmethod
    def predict(self, images: NoisyImages, condition: Condition) -> Tensor:
        """Return a prediction of the objective's target, in the shape of the noisy images.

        A network with an early head gives two, stacked along a further first dimension. `split_heads` takes both forms.
        """

    def predict_to_sample(self, images: NoisyImages, condition: Condition, sampling: SamplingOptions) -> Tensor:
        """Return the prediction that a sampler with these options is to step by."""
        return self.predict(images, condition)

    def sampling_levels(self, objective: Objective, sampling: SamplingOptions, strength: float) -> Levels:
        """Return the levels of sampling. A `strength` below 1 leaves only that share of the steps."""
        levels = objective.sampling_half_logsnrs(sampling.sample_steps, sampling.final_noise)
        steps = max(1, round(strength * (len(levels) - 1)))
        return Levels([], levels[-1 - steps :])

    def limit_guided(self, guided: Tensor, strong: Tensor, noisy: Tensor) -> Tensor:
        """Return what becomes of a clean estimate under classifier-free guidance. `strong` is that without it."""
        return guided

    def closed_form_at(self, half_logsnr: float) -> ClosedForm | None:
        """Return the denoiser that is all of the prediction at this level, if the network has no part in it."""
        return None

    @property
    def first_trained_quantile(self) -> float:
        """The share of the objective's training levels, from the noisiest on, at which there is nothing to learn."""
        return 0.0

    def select_classes(self, class_ids: Sequence[int]) -> None:
        """Become a backbone of other classes, each of which begins as the old class with the given number."""


class NetworkBackbone(Backbone):
    """A module whose `forward(images, time, condition)` is the prediction, as our own networks' is."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network

    def predict(self, images: NoisyImages, condition: Condition) -> Tensor:
        network_input = images.network_input
        if condition.input_channels is not None:
            network_input = torch.cat([network_input, condition.input_channels], dim=1)
        return self._network(network_input, images.time, condition)

    def select_classes(self, class_ids: Sequence[int]) -> None:
        for embedding in [module for module in self._network.modules() if isinstance(module, Embedding)]:
            embedding.select_classes(class_ids)

    def modules(self) -> dict[str, nn.Module]:
        return {"network": self._network}

    def groups(self) -> dict[str, nn.Module]:
        return {"model": self._network}
