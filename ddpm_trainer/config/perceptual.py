"""Settings of the perceptual losses: a feature loss, a critic and REPA, all on a frozen network's features."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat

from ddpm_trainer.config.flat import FlatSettings, plain
from ddpm_trainer.config.section import DERIVED, FIXED, TRANSIENT, Follows, PathText, Section

CRITIC, PROJECTOR = "critic", "projector"
"""The auxiliary modules, which only training needs. Each name is a parameter group's, and prefixes its tensors."""


class PerceptualOptions(Section):
    """Perceptual losses, which make photographs sharp"""

    perceptual: Annotated[bool | None, TRANSIENT] = None
    """Give a new run these losses, with noise levels and a sampler of few steps to suit them. Default: on for 100 or
    more colour images of over 40 and up to 80 pixels a side, with no recipe, network or objective named.
    Image to image has its own weights, and gets them at any size over 40."""
    feature_loss: Annotated[NonNegativeFloat, FIXED] = 0.0
    """The weight of a distance between the estimate and the clean image in a frozen network's features; 0 is off.
    Default: 0.5 with --perceptual, else 0."""
    critic_loss: Annotated[NonNegativeFloat, FIXED] = 0.0
    """The weight of a critic, which learns to tell the two apart by those features; 0 is off.
    Default: 0.06 with --perceptual, else 0."""
    repa_loss: Annotated[NonNegativeFloat, FIXED] = 0.0
    """The weight of representation alignment, by which the network's tokens learn to predict those features of the
    clean image; 0 is off. Default: 2 with --perceptual, else 0."""
    critic_lr: PositiveFloat = 2e-3
    """The peak learning rate of the critic, and of the projector that --repa-loss trains."""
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
    """The weights of the three losses, of which at least one is above zero."""

    feature_weight: float
    critic_weight: float
    repa_weight: float
    critic_lr: float
    network: LossNetworkSpec

    @property
    def judges_the_estimate(self) -> bool:
        """Whether the frozen network is to see the estimates, and not only the clean images."""
        return bool(self.feature_weight or self.critic_weight)

    @property
    def auxiliary_rates(self) -> dict[str, float]:
        """The peak learning rate of each auxiliary module that these losses have."""
        weights = {CRITIC: self.critic_weight, PROJECTOR: self.repa_weight}
        return {name: self.critic_lr for name, weight in weights.items() if weight}

    def to_flat(self) -> FlatSettings:
        return plain(
            feature_loss=self.feature_weight,
            critic_loss=self.critic_weight,
            repa_loss=self.repa_weight,
            critic_lr=self.critic_lr,
            loss_network=self.network.location,
            loss_network_revision=self.network.revision,
            loss_network_fingerprint=self.network.fingerprint,
        )


def resolve_perceptual(options: PerceptualOptions) -> PerceptualSpec | None:
    weights = (options.feature_loss, options.critic_loss, options.repa_loss)
    if not any(weights):
        return None
    network = LossNetworkSpec(options.loss_network, options.loss_network_revision, options.loss_network_fingerprint)
    return PerceptualSpec(*weights, options.critic_lr, network)


def is_auxiliary(tensor_name: str) -> bool:
    """Return whether a checkpoint's tensor is one that only training needs."""
    return tensor_name.partition(".")[0] in (CRITIC, PROJECTOR)
