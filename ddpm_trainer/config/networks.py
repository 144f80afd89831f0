from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from ddpm_trainer.config.section import FIXED, Follows, Section, flag, split_commas
from ddpm_trainer.errors import TrainerError

_NETWORK = Follows("network")
_CPU_WIDTHS = ((8, 32, 64), (16, 48, 96), (16, 64, 128))  # of the unet, for each budget
_NO_MIXTURE = {"mixture_clusters": 0, "mixture_first": False}

Widths = Annotated[
    tuple[Annotated[int, Field(gt=0, multiple_of=8)], ...], Field(min_length=1), BeforeValidator(split_commas)
]
Stages = Annotated[tuple[NonNegativeInt, ...], BeforeValidator(split_commas)]


class NetworkSettings(Section):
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
    token_mixer: Annotated[Literal["attention", "gate"] | None, FIXED, _NETWORK] = None
    """unet: how tokens see one another. Default: gate for up to 256 of them on a CPU, else attention."""
    mixture_clusters: Annotated[NonNegativeInt | None, FIXED, _NETWORK] = None
    """unet, transformer: the clusters of a Gaussian mixture whose guess the network corrects; 0 is none.
    Default for unet: one for every 16 images, from 8 to 1024, for images of up to 128 x 128."""
    mixture_first: Annotated[bool | None, FIXED, _NETWORK, Follows("mixture_clusters")] = None
    """unet, transformer: leave the highest noise to the mixture alone, and train the network on the rest.
    Default: on for a unet with a mixture, but not with --from."""
    attention_stages: Annotated[Stages | None, FIXED, _NETWORK] = None
    """ddpm-unet: the stages with attention, counted from 0."""
    dropout: Annotated[float, Field(ge=0, lt=1), FIXED] = 0.0
    """The share of activations dropped inside each block."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass: less memory, more time, the same result."""

    def completed(self, image_side: float, on_cpu: bool, budget: int = 0, channels: int = 3) -> "NetworkSettings":
        """Fill in sizes, and refuse those that this network would ignore. A budget is 0, 1 or 2, for a CPU."""
        sizes, given = _default_sizes(self, image_side, on_cpu, budget, channels), self.stored()
        for key in {key for key in given if _NETWORK in type(self).model_fields[key].metadata} - sizes.keys():
            raise TrainerError(f"--network {self.network} has no {flag(key)}.")
        stages = len(given.get("widths", sizes["widths"]))
        if "attention_stages" in sizes:
            sizes["attention_stages"] = [stage for stage in range(stages) if 12 <= image_side / 2**stage < 24]
        if any(stage >= stages for stage in self.attention_stages or ()):
            raise TrainerError(f"--attention-stages counts from 0, and --widths makes only {stages} stages.")
        if self.network == "transformer" and (stages > 1 or self.depth == 0):
            raise TrainerError("A transformer takes one number for --widths and a --depth of 1 or more.")
        return NetworkSettings(**sizes | given)


def _default_sizes(given: NetworkSettings, side: float, on_cpu: bool, budget: int, channels: int) -> dict[str, Any]:
    def halvings(limit: float) -> int:
        """How many it takes to bring the side down to `limit`."""
        return next(count for count in range(32) if side / 2**count <= limit)

    to_tokens = max(1, halvings(10 if on_cpu else 20))  # about 8 x 8 tokens on a CPU, and up to 20 x 20 elsewhere
    if given.network == "transformer":
        width, depth = (128, 4) if on_cpu else (384, 12)
        return {"widths": [width], "depth": depth, "patch_size": 2**to_tokens, **_NO_MIXTURE}
    if given.network == "ddpm-unet":
        widths = [(32 if on_cpu else 128) * min(2**stage, 2) for stage in range(max(2, halvings(7) + 1))]
        return {"widths": widths, "res_blocks": 1 if on_cpu else 2, "attention_stages": []}

    if given.widths:
        to_patches = min(2, max(0, to_tokens + 1 - len(given.widths)))
    else:
        to_patches = 0 if on_cpu and side <= 40 else 1 if side < 128 else 2
    patch_size = given.patch_size or 2**to_patches
    stages = max(2, to_tokens + 2 - patch_size.bit_length())
    if not on_cpu:
        widths = [128 * min(2**stage, 4) for stage in range(stages)]
        return {
            "widths": widths,
            "patch_size": patch_size,
            "res_blocks": 2,
            "depth": 6,
            "token_mixer": "attention",
            **_NO_MIXTURE,
        }
    finest, middle, bottom = _CPU_WIDTHS[budget]
    finest = middle if patch_size > 1 else finest + 8 * (channels > 1)
    widths = [finest, *[middle] * (stages - 2), bottom]
    depth = 3 if budget == 2 else 2
    tokens = (side / patch_size / 2 ** (len(given.widths or widths) - 1)) ** 2
    token_mixer = "gate" if tokens <= 256 else "attention"  # a gate has weights for each pair of tokens
    return {
        "widths": widths,
        "patch_size": patch_size,
        "res_blocks": 1,
        "depth": depth,
        "token_mixer": token_mixer,
        **_NO_MIXTURE,
    }
