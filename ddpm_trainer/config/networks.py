"""Settings of the backbone: which network, its sizes, and the Gaussian mixture that may wrap it."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from ddpm_trainer.config.flat import FlatSettings, flatten
from ddpm_trainer.config.section import DERIVED, FIXED, Follows, Section, split_commas
from ddpm_trainer.errors import TrainerError

Width = Annotated[int, Field(gt=0, multiple_of=8)]
Widths = Annotated[tuple[Width, ...], Field(min_length=1), BeforeValidator(split_commas)]
Stages = Annotated[tuple[NonNegativeInt, ...], BeforeValidator(split_commas)]
TokenMixer = Literal["attention", "gate"]

_NETWORK = Follows("network")


class NetworkOptions(Section):
    """The network. Default sizes suit the image size, the device and the length"""

    network: Annotated[Literal["unet", "ddpm-unet", "transformer"], FIXED] = "unet"
    """A light U-Net with token blocks at the bottom, the 2020 paper's U-Net, or a diffusion transformer."""
    widths: Annotated[Widths | None, FIXED, _NETWORK] = None
    """Channels at each stage, finest first, such as 32,64. A transformer has one."""
    patch_size: Annotated[PositiveInt | None, FIXED, _NETWORK] = None
    """unet, transformer: the side of the squares of pixels that the first stage works on."""
    res_blocks: Annotated[PositiveInt | None, FIXED, _NETWORK] = None
    """unet, ddpm-unet: residual blocks per stage, each way."""
    depth: Annotated[NonNegativeInt | None, FIXED, _NETWORK] = None
    """unet, transformer: token blocks."""
    token_mixer: Annotated[TokenMixer | None, FIXED, _NETWORK] = None
    """unet: how tokens see one another. Default: gate for up to 256 of them on a CPU, else attention."""
    mixture_clusters: Annotated[NonNegativeInt, FIXED, _NETWORK] = 0
    """unet, transformer: the clusters of a Gaussian mixture whose guess the network corrects; 0 is none.
    Default for unet: one for every 16 images, up to 1024, for 100 or more images of up to 128 x 128; but none on a CPU
    for colour images of over 96 x 96 without --perceptual."""
    mixture_first: Annotated[bool, FIXED, _NETWORK, Follows("mixture_clusters")] = False
    """unet, transformer: leave the highest noise to the mixture alone, and train the network on the rest.
    Default: on for a unet with a mixture, but not with --from."""
    mixture_until: Annotated[float, Field(gt=0.5, le=1), FIXED, _NETWORK, Follows("mixture_clusters")] = 1.0
    """unet, transformer: with --mixture-first, the network takes over at this noise or lower.
    Default: 0.85 with --perceptual, else 1."""
    mixture_screened: Annotated[bool, DERIVED] = True
    """Whether the mixture was fitted so that it holds no image. Those of format version 1 were not."""
    attention_stages: Annotated[Stages | None, FIXED, _NETWORK] = None
    """ddpm-unet: the stages with attention, counted from 0."""
    dropout: Annotated[float, Field(ge=0, lt=1), FIXED] = 0.0
    """The share of activations dropped in each block. Default: 0.05 to 0.25 for a run of over 1,000 epochs, else 0."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass: less memory, more time, the same result."""


@dataclass(frozen=True)
class UNetSpec:
    """The default network. `NetworkOptions` describes the fields, here and below."""

    name: ClassVar = "unet"
    takes_mixture: ClassVar = True
    has_weights_per_position: ClassVar = True
    """Then its weights must be stretched to work at another image size."""

    widths: tuple[int, ...]
    patch_size: int
    res_blocks: int
    depth: int
    token_mixer: TokenMixer
    dropout: float
    activation_checkpointing: bool


@dataclass(frozen=True)
class DdpmUNetSpec:
    """The U-Net of the 2020 paper."""

    name: ClassVar = "ddpm-unet"
    takes_mixture: ClassVar = False
    has_weights_per_position: ClassVar = False

    widths: tuple[int, ...]
    res_blocks: int
    attention_stages: tuple[int, ...]
    dropout: float
    activation_checkpointing: bool


@dataclass(frozen=True)
class TransformerSpec:
    """A diffusion transformer."""

    name: ClassVar = "transformer"
    takes_mixture: ClassVar = True
    has_weights_per_position: ClassVar = True

    widths: tuple[int, ...]
    """There is only one."""
    patch_size: int
    depth: int
    dropout: float
    activation_checkpointing: bool


NetworkSpec = UNetSpec | DdpmUNetSpec | TransformerSpec


@dataclass(frozen=True)
class PipelineSpec:
    """The denoiser of a diffusers pipeline. Its sizes are the pipeline's, and are not stored."""

    name: ClassVar = "pipeline"

    activation_checkpointing: bool


@dataclass(frozen=True)
class MixtureSpec:
    """A Gaussian mixture whose guess the network corrects."""

    clusters: int
    first: bool
    """Whether the highest noise is left to the mixture alone."""
    until: float
    """The highest sigma at which the network may take over."""
    screened: bool = True
    """Whether it is known to hold no image."""

    def to_flat(self) -> FlatSettings:
        return {f"mixture_{key}": value for key, value in flatten(self).items()}


def resolve_mixture(options: NetworkOptions) -> MixtureSpec | None:
    if options.mixture_first and not options.mixture_clusters:
        raise TrainerError("--mixture-first needs a mixture, and --mixture-clusters is 0.")
    if not options.mixture_clusters:
        return None
    return MixtureSpec(options.mixture_clusters, options.mixture_first, options.mixture_until, options.mixture_screened)


def backbone_to_flat(spec: NetworkSpec | PipelineSpec, mixture: MixtureSpec | None) -> FlatSettings:
    if isinstance(spec, PipelineSpec):
        return flatten(spec)
    return {"network": spec.name} | flatten(spec) | mixture_to_flat(spec, mixture)


def mixture_to_flat(spec: NetworkSpec, mixture: MixtureSpec | None) -> FlatSettings:
    if not spec.takes_mixture:
        return {}
    if mixture:
        return mixture.to_flat()
    return {"mixture_clusters": 0, "mixture_first": False, "mixture_until": NetworkOptions().mixture_until}
