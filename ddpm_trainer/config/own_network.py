"""Settings that stand for a network of the user's own. Only the name of its class is stored."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field

from ddpm_trainer.config.flat import FlatSettings
from ddpm_trainer.config.networks import MixtureSpec
from ddpm_trainer.config.section import DERIVED, FIXED, Section


class OwnNetworkOptions(Section):
    """A network of your own"""

    own_network: Annotated[str | None, Field(title="the network's class"), FIXED, DERIVED] = None


@dataclass(frozen=True)
class OwnNetworkSpec:
    """The network that was given to `Diffusion`."""

    name: str
    activation_checkpointing: ClassVar = False

    def to_flat(self, mixture: MixtureSpec | None) -> FlatSettings:
        return {"own_network": self.name} | (mixture.to_flat() if mixture else {"mixture_clusters": 0})
