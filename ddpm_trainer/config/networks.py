"""Settings of the backbone: the kind of model, its network, and the Gaussian mixture that may wrap that."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

from ddpm_trainer.config.section import AUTO, DERIVED, FIXED, TRANSIENT, Follows, Needs, Section, split_commas

Kind = Literal["module", "own-network", "network", "pipeline", "text-to-image"]
Width = Annotated[int, Field(gt=0, le=8192, multiple_of=8)]
Widths = Annotated[tuple[Width, ...], Field(min_length=1, max_length=12), BeforeValidator(split_commas)]
Stages = Annotated[tuple[NonNegativeInt, ...], BeforeValidator(split_commas)]
TokenMixer = Literal["attention", "gate"]

_NOT_OF_DIFFUSERS = "cannot be added to a diffusers model"
OUR_NETWORK = Needs("kind", ("network",), f"{_NOT_OF_DIFFUSERS}, or to a network of your own")
OUR_DIFFUSION = Needs("kind", ("network", "own-network"), _NOT_OF_DIFFUSERS)
TEXT_TO_IMAGE = Needs("kind", ("text-to-image",), "needs --from a text-to-image pipeline")
WITH_TOKENS = Needs("network", ("unet", "transformer"))
WITH_MIXTURE = Needs("mixture_clusters", reason="needs a model with a mixture, and --mixture-clusters is 0")

_SIZE = (FIXED, OUR_NETWORK, Follows("network"))
_CONVOLUTIONAL = Needs("network", ("unet", "ddpm-unet"))
WITHOUT_INPUTS = Needs("condition_channels", (None,), "cannot go with input images")


class KindOptions(Section):
    """What is trained"""

    kind: Annotated[Kind, Field(title="the kind of model"), FIXED, DERIVED] = "module"
    """A user's module with its own loss, a user's network in `Diffusion`, one of our networks, or a diffusers pipeline
    without or with prompts."""
    own_network: Annotated[str | None, Field(title="the network's class"), FIXED, DERIVED] = None


class NetworkOptions(Section):
    """The network"""

    network: Annotated[Literal["unet", "ddpm-unet", "transformer"], FIXED, OUR_NETWORK] = "unet"
    """unet is a light U-Net with token blocks at the bottom, ddpm-unet the 2020 paper's, and transformer a diffusion
    transformer. FILE.py:CLASS is a network of your own."""
    network_file: Annotated[str | None, DERIVED, TRANSIENT] = None
    """Where --network names a user's code. No run stores it, since a stored file must never make code run."""
    widths: Annotated[Widths, *_SIZE] = AUTO
    """Channels at each stage, finest first, such as 32,64. A transformer has one."""
    patch_size: Annotated[int, Field(gt=0, le=512), *_SIZE, WITH_TOKENS] = AUTO
    """unet, transformer: the side of the squares of pixels that the first stage works on."""
    res_blocks: Annotated[int, Field(gt=0, le=64), FIXED, OUR_NETWORK, _CONVOLUTIONAL] = AUTO
    """unet, ddpm-unet: residual blocks per stage, each way."""
    depth: Annotated[int, Field(ge=0, le=256), *_SIZE, WITH_TOKENS] = AUTO
    """unet, transformer: token blocks."""
    token_mixer: Annotated[TokenMixer, FIXED, OUR_NETWORK, Needs("network", ("unet",))] = AUTO
    """unet: how tokens see one another."""
    early_head: Annotated[bool, FIXED, OUR_NETWORK, WITH_TOKENS, WITHOUT_INPUTS] = False
    """unet, transformer: also train an output from the first third of the token blocks, for --internal-guidance."""
    attention_stages: Annotated[Stages, *_SIZE, Needs("network", ("ddpm-unet",))] = AUTO
    """ddpm-unet: the stages with attention, counted from 0. Default: those of 12 to 23 pixels a side."""
    head_start: Annotated[bool, FIXED, OUR_NETWORK] = False
    """Begin from a small network that was trained on other photographs, and comes with the package. Default: on in the
    photo recipe on a CPU, unless you ask for another network."""
    head_start_fingerprint: Annotated[str | None, DERIVED, Needs("head_start")] = None
    dropout: Annotated[float, Field(ge=0, lt=1), FIXED, OUR_NETWORK] = 0.0
    """The share of activations dropped in each block."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass: less memory, more time, the same result."""

    @model_validator(mode="before")
    @classmethod
    def _set_a_users_file_apart(cls, values: Any) -> Any:
        network = values.get("network") if isinstance(values, dict) else None
        if isinstance(network, str) and (".py" in network or ":" in network):
            return {"network_file" if key == "network" else key: value for key, value in values.items()}
        return values

    @property
    def has_weights_per_position(self) -> bool:
        """Whether its weights must be stretched to work at another image size."""
        return WITH_TOKENS.is_met_by(self.network)


class MixtureOptions(Section):
    """The mixture, whose guess a unet or a transformer corrects"""

    needs = (OUR_DIFFUSION, WITH_TOKENS)

    mixture_clusters: Annotated[int, Field(ge=0, le=100_000), FIXED] = 0
    """The clusters of the Gaussian mixture; 0 is none."""
    mixture_first: Annotated[bool, FIXED, WITH_MIXTURE] = False
    """Leave the highest noise to the mixture alone, and train the network on the rest. Default: on, unless there is a
    --from or an input image."""
    mixture_until: Annotated[float, Field(gt=0.5, le=1), FIXED, WITH_MIXTURE] = 1.0
    """With --mixture-first, the network takes over at this noise or lower. Default: the recipe's."""
    mixture_screened: Annotated[bool, DERIVED, WITH_MIXTURE] = True
    """Whether the mixture is known to hold no image."""
