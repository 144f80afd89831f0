"""Backbones: the part of a model that predicts the objective's target from noisy images."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ddpm_trainer.core.batch import Condition
from ddpm_trainer.models.parts import Part
from ddpm_trainer.networks.layers import Embedding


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


class Backbone(Part, ABC):
    """A network behind the one call that the rest of the model makes."""

    @abstractmethod
    def predict(self, images: NoisyImages, condition: Condition) -> Tensor:
        """Return a prediction of the objective's target, in the shape of the noisy images."""

    @property
    def switch_half_logsnr(self) -> float:
        """The noise level up to which a mixture can do without the network. With no mixture, that is pure noise."""
        return -math.inf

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
