"""Settings of the perceptual losses: a feature loss and a critic, both on a frozen network's features."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat

from ddpm_trainer.config.flat import FlatSettings, plain
from ddpm_trainer.config.section import DERIVED, FIXED, TRANSIENT, Follows, PathText, Section

CRITIC = "critic"
"""The name of the critic's parameter group, and the prefix of its tensors in a checkpoint."""


class PerceptualOptions(Section):
    """Perceptual losses, which make photographs sharp"""

    aligned: Annotated[bool | None, TRANSIENT] = None
    """Whether the subject is in the same place in each image, as in cropped faces. A new run on 100 or more such
    colour images, of over 40 and up to 128 pixels a side, gets both losses and samples in 3 steps.
    Default: it is measured."""
    feature_loss: Annotated[NonNegativeFloat, FIXED] = 0.0
    """The weight of a distance between the estimate and the clean image in a frozen network's features; 0 is off.
    Default: 0.5 for --aligned images, else 0."""
    critic_loss: Annotated[NonNegativeFloat, FIXED] = 0.0
    """The weight of a critic, which learns to tell the two apart by those features; 0 is off.
    Default: 0.15 for --aligned images, else 0."""
    critic_lr: PositiveFloat = 2e-3
    """The critic's peak learning rate."""
    loss_network: PathText = "timm/resnet18.a1_in1k"
    """That network: a ResNet-18 by its hub name, or a folder with its model.safetensors."""
    loss_network_revision: Annotated[str | None, DERIVED, Follows("loss_network")] = None
    loss_network_fingerprint: Annotated[
        str | None, Field(title="the weights of --loss-network"), FIXED, DERIVED, Follows("loss_network")
    ] = None


@dataclass(frozen=True)
class LossNetworkSpec:
    """The frozen network. Its revision and its fingerprint are None until its weights have been found."""

    location: str
    revision: str | None
    """The hub's commit. A folder has none."""
    fingerprint: str | None


@dataclass(frozen=True)
class PerceptualSpec:
    """The weights of the two losses, of which at least one is above zero."""

    feature_weight: float
    critic_weight: float
    critic_lr: float
    network: LossNetworkSpec

    def to_flat(self) -> FlatSettings:
        return plain(
            feature_loss=self.feature_weight,
            critic_loss=self.critic_weight,
            critic_lr=self.critic_lr,
            loss_network=self.network.location,
            loss_network_revision=self.network.revision,
            loss_network_fingerprint=self.network.fingerprint,
        )


def resolve_perceptual(options: PerceptualOptions) -> PerceptualSpec | None:
    if not options.feature_loss and not options.critic_loss:
        return None
    network = LossNetworkSpec(options.loss_network, options.loss_network_revision, options.loss_network_fingerprint)
    return PerceptualSpec(options.feature_loss, options.critic_loss, options.critic_lr, network)
