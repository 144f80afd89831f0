"""Settings of the losses: what the network learns to output, at which noise levels, and what else it is judged by."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from ddpm_trainer.config.data import IN_PIXELS
from ddpm_trainer.config.networks import OUR_DIFFUSION, OUR_NETWORK, WITH_TOKENS, WITHOUT_INPUTS
from ddpm_trainer.config.section import AUTO, DERIVED, FIXED, Follows, Needs, PathText, Section

Prediction = Literal["noise", "clean", "v"]

FLOW = Needs("objective", ("flow",))
_DDPM = Needs("objective", ("ddpm",))

PERCEPTUAL_WEIGHTS = ("feature_loss", "critic_loss", "repa_loss")

CRITIC, PROJECTOR, WARP_CONTROL, HIDDEN_CENTRES = "critic", "projector", "warp_control", "hidden_centres"
"""The auxiliary modules, which only training needs. Each name prefixes its tensors, and is any parameter group's."""


class ObjectiveOptions(Section):
    """What the network learns"""

    objective: Annotated[Literal["flow", "ddpm", "edm"], FIXED] = "flow"
    """Flow matching, DDPM or EDM."""
    prediction: Annotated[Prediction, FIXED, _DDPM] = "v"
    """ddpm: what the network outputs. A base decides it, unless that is a single file."""
    noise_schedule: Annotated[Literal["linear", "cosine", "sigmoid"], FIXED, _DDPM, OUR_DIFFUSION] = "cosine"
    """ddpm: how noise grows over the timesteps."""
    timesteps: Annotated[int, Field(ge=2, le=100_000), FIXED, _DDPM] = 1000
    """ddpm: the number of noise levels."""
    zero_terminal_snr: Annotated[bool, FIXED, _DDPM] = False
    """ddpm: make the last timestep pure noise."""
    min_snr: Annotated[NonNegativeFloat, FIXED, _DDPM] = 0.0
    """ddpm: cap the loss weight at this signal-to-noise ratio; 5 is usual, and 0 is off."""
    noise_shift: Annotated[PositiveFloat, FIXED, FLOW] = AUTO
    """flow: multiply noise against signal by this. Default: the recipe's, which grows with the image's side."""
    least_noise_factor: Annotated[float, Field(ge=0.25, le=1), DERIVED, OUR_NETWORK] = 1.0
    """Below 64 pixels all default noise falls with the side, since fewer pixels average it out, but only to this
    factor. It is stored for a fine-tune at another size."""
    clean_output: Annotated[bool, FIXED, FLOW] = False
    """flow: the network outputs the clean image in place of the velocity."""
    clamp_loss: Annotated[bool, FIXED, FLOW, IN_PIXELS] = False
    """flow: clamp the estimate of the clean image to the pixels' range in the loss too."""
    huber_delta: Annotated[NonNegativeFloat, FIXED, FLOW] = 0.0
    """flow: at low noise, errors above this count linearly; 0 is never."""
    data_deviation: Annotated[PositiveFloat, FIXED, Needs("objective", ("edm",))] = 0.5
    """edm: the standard deviation of pixels in -1..1."""


class PerceptualOptions(Section):
    """Perceptual losses, which make photographs sharp"""

    needs = (OUR_DIFFUSION,)

    feature_loss: Annotated[NonNegativeFloat, FIXED, IN_PIXELS] = 0.0
    """The weight of a distance between the estimate and the clean image in a frozen network's features; 0 is off."""
    critic_loss: Annotated[NonNegativeFloat, FIXED, IN_PIXELS] = 0.0
    """The weight of a critic, which learns to tell the two apart by those features; 0 is off."""
    repa_loss: Annotated[NonNegativeFloat, FIXED, OUR_NETWORK, WITH_TOKENS] = 0.0
    """The weight of representation alignment, by which the network's tokens learn to predict those features of the
    clean image; 0 is off."""
    loss_scale: Annotated[float, Field(ge=0.125, le=8), FIXED] = 1.0
    """Show the frozen network the images at this factor of their size. Default: the recipe's."""
    loss_zoom: Annotated[float, Field(ge=0, le=1), FIXED] = 0.0
    """Show it each image zoomed in or out at random, by up to this many octaves. That prevents hatching and dots."""
    hidden_classes: Annotated[int, Field(ge=0, le=1024), FIXED, OUR_NETWORK, WITHOUT_INPUTS] = 0
    """Sort the images into this many clusters by those features, and train on them as classes, which need no labels and
    allow --guidance. Each sample draws its own. 0 is off. Default: the recipe's."""
    critic_lr: PositiveFloat = 2e-3
    """The peak learning rate of the critic, and of the projector that --repa-loss trains."""
    loss_network: PathText = "timm/resnet18.a1_in1k"
    """That network: a ResNet-18 by its hub name, or a folder with its model.safetensors."""
    loss_network_revision: Annotated[str | None, DERIVED, Follows("loss_network")] = None
    loss_network_fingerprint: Annotated[
        str | None, Field(title="the weights of --loss-network"), FIXED, DERIVED, Follows("loss_network")
    ] = None

    @property
    def are_on(self) -> bool:
        return any(getattr(self, name) for name in PERCEPTUAL_WEIGHTS)

    @property
    def auxiliary_rates(self) -> dict[str, float]:
        """The peak learning rate of each auxiliary module that these losses have."""
        weights = {CRITIC: self.critic_loss, PROJECTOR: self.repa_loss}
        return {name: self.critic_lr for name, weight in weights.items() if weight}


def is_auxiliary(tensor_name: str) -> bool:
    """Return whether a checkpoint's tensor is one that only training needs."""
    return tensor_name.partition(".")[0] in (CRITIC, PROJECTOR, WARP_CONTROL, HIDDEN_CENTRES)
