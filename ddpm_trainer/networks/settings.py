from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from ddpm_trainer.errors import TrainerError
from ddpm_trainer.settings import FIXED, Follows, Section, flag, split_commas

_NETWORK = Follows("network")

Widths = Annotated[
    tuple[Annotated[int, Field(gt=0, multiple_of=8)], ...], Field(min_length=1), BeforeValidator(split_commas)
]
Stages = Annotated[tuple[NonNegativeInt, ...], BeforeValidator(split_commas)]


class NetworkSettings(Section):
    """The network. Default sizes suit the image size and the device"""

    network: Annotated[Literal["unet", "ddpm-unet", "transformer"], FIXED] = "unet"
    """A patchified U-Net with a transformer at the bottom, the 2020 paper's U-Net, or a diffusion transformer."""
    widths: Annotated[Widths | None, FIXED, _NETWORK] = None
    """Channels at each stage, finest first, such as 32,64. A transformer has one."""
    patch_size: Annotated[PositiveInt | None, FIXED, _NETWORK] = None
    """unet, transformer: the side of the squares of pixels that the first stage works on."""
    res_blocks: Annotated[PositiveInt | None, FIXED, _NETWORK] = None
    """unet, ddpm-unet: residual blocks per stage, each way."""
    depth: Annotated[NonNegativeInt | None, FIXED, _NETWORK] = None
    """unet, transformer: transformer blocks."""
    attention_stages: Annotated[Stages | None, FIXED, _NETWORK] = None
    """ddpm-unet: the stages with attention, counted from 0."""
    dropout: Annotated[float, Field(ge=0, lt=1), FIXED] = 0.0
    """The share of activations dropped inside each block."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass: less memory, more time, the same result."""

    def completed(self, image_side: float, on_cpu: bool) -> "NetworkSettings":
        """Fill in sizes, and refuse those that this network would ignore."""
        sizes, given = _default_sizes(self.network, image_side, on_cpu), self.stored()
        for key in given.keys() & {"patch_size", "res_blocks", "depth", "attention_stages"} - sizes.keys():
            raise TrainerError(f"--network {self.network} has no {flag(key)}.")
        stages = len(given.get("widths", sizes["widths"]))
        if "attention_stages" in sizes:
            sizes["attention_stages"] = [stage for stage in range(stages) if 12 <= image_side / 2**stage < 24]
        if any(stage >= stages for stage in self.attention_stages or ()):
            raise TrainerError(f"--attention-stages counts from 0, and --widths makes only {stages} stages.")
        if self.network == "transformer" and (stages > 1 or self.depth == 0):
            raise TrainerError("A transformer takes one number for --widths and a --depth of 1 or more.")
        return NetworkSettings(**sizes | given)


def _default_sizes(network: str, side: float, on_cpu: bool) -> dict[str, Any]:
    def halvings(limit: float) -> int:
        """How many it takes to bring the side down to `limit`."""
        return next(count for count in range(32) if side / 2**count <= limit)

    if network == "transformer":
        patch = 2 ** max(1, halvings(10 if on_cpu else 20))
        return {"widths": [128 if on_cpu else 384], "depth": 4 if on_cpu else 12, "patch_size": patch}
    base = 32 if on_cpu else 128
    if network == "ddpm-unet":
        widths = [base * min(2**stage, 2) for stage in range(max(2, halvings(7) + 1))]
        return {"widths": widths, "res_blocks": 1 if on_cpu else 2, "attention_stages": []}
    # Attention works on about 8 x 8 positions on a CPU, and on up to 20 x 20 elsewhere.
    patch_halvings = 1 if side < 128 else 2
    stages = max(2, halvings(10 if on_cpu else 20) - patch_halvings + 1)
    return {
        "widths": [base * min(2**stage, 4) for stage in range(stages)],
        "patch_size": 2**patch_halvings,
        "res_blocks": 1 if on_cpu else 2,
        "depth": 2 if on_cpu else 6,
    }
