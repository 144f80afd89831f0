"""The default sizes of our own networks, by image, device and budget.

docs/speed.md says what those for a CPU rest on. Those for a GPU are untuned.
"""

from dataclasses import fields
from enum import IntEnum
from itertools import count

from ddpm_trainer.config.data import ImageSpec
from ddpm_trainer.config.networks import (
    DdpmUNetSpec,
    NetworkOptions,
    NetworkSpec,
    TransformerSpec,
    UNetSpec,
    mixture_to_flat,
)
from ddpm_trainer.config.section import flag
from ddpm_trainer.errors import TrainerError


class Budget(IntEnum):
    """What a run can afford, which decides the size of its U-Net. On two cores: about 1, 4, and 16+ minutes."""

    SHORT = 0
    MEDIUM = 1
    LONG = 2


_CPU_UNET_WIDTHS = {Budget.SHORT: (8, 32, 64), Budget.MEDIUM: (16, 48, 96), Budget.LONG: (16, 64, 128)}
"""The widths of the stage on single pixels, of the middle stages, and of the bottom."""
_CPU_UNET_DEPTHS = {Budget.SHORT: 2, Budget.MEDIUM: 2, Budget.LONG: 3}
_WIDTH_FOR_COLOUR = 8
_LARGEST_SIDE_WITHOUT_PATCHES = 40  # on a CPU
SMALLEST_SIDE_FOR_4X4_PATCHES = 128
_MOST_GATED_TOKENS = 256  # a gate has weights for each pair of tokens

_GPU_FIRST_WIDTH = 128
_GPU_UNET_FIRST_WIDTHS = {Budget.SHORT: 64, Budget.MEDIUM: _GPU_FIRST_WIDTH, Budget.LONG: 192}
_GPU_UNET_DEPTH = 6

_CPU_DDPM_UNET_FIRST_WIDTH = 32
_DDPM_UNET_BOTTOM_SIDE = 7
_DDPM_UNET_ATTENTION_SIDES = (12, 24)  # around the paper's 16

# Width and depth.
_CPU_TRANSFORMER = (128, 4)
_GPU_TRANSFORMER = (384, 12)  # DiT-S

# The most tokens to a side.
_CPU_TOKEN_SIDE = 10
_GPU_TOKEN_SIDE = 20


def resolve_network(options: NetworkOptions, image: ImageSpec, budget: Budget, *, on_cpu: bool) -> NetworkSpec:
    """Return one of our own networks, with default sizes where none are given. Refuse sizes that it would ignore."""
    spec: NetworkSpec
    match options.network:
        case "unet":
            spec = _resolve_unet(options, image, budget, on_cpu=on_cpu)
        case "ddpm-unet":
            spec = _resolve_ddpm_unet(options, image, on_cpu=on_cpu)
        case "transformer":
            spec = _resolve_transformer(options, image, on_cpu=on_cpu)
    used = {"network", "mixture_screened", *(field.name for field in fields(spec)), *mixture_to_flat(spec, None)}
    if ignored := [key for key in options.given_keys() if key not in used]:
        raise TrainerError(f"--network {options.network} has no {flag(ignored[0])}.")
    return spec


def _resolve_unet(options: NetworkOptions, image: ImageSpec, budget: Budget, *, on_cpu: bool) -> UNetSpec:
    halvings = _halvings_to_tokens(image, on_cpu=on_cpu)
    patch_size = options.patch_size or _default_patch_size(options, image, halvings, on_cpu=on_cpu)
    halvings_by_patches = patch_size.bit_length() - 1
    stages = max(2, 1 + halvings - halvings_by_patches)
    if on_cpu:
        widths = options.widths or _cpu_unet_widths(image, budget, patch_size, stages)
    else:
        widths = options.widths or _doubling_widths(_GPU_UNET_FIRST_WIDTHS[budget], stages, most_doublings=2)
    tokens = (image.side / patch_size / 2 ** (len(widths) - 1)) ** 2
    default_depth = _CPU_UNET_DEPTHS[budget] if on_cpu else _GPU_UNET_DEPTH
    return UNetSpec(
        widths=widths,
        patch_size=patch_size,
        res_blocks=options.res_blocks or _default_res_blocks(on_cpu=on_cpu),
        depth=default_depth if options.depth is None else options.depth,
        token_mixer=options.token_mixer or ("gate" if on_cpu and tokens <= _MOST_GATED_TOKENS else "attention"),
        dropout=options.dropout,
        activation_checkpointing=options.activation_checkpointing,
    )


def _default_patch_size(options: NetworkOptions, image: ImageSpec, halvings: int, *, on_cpu: bool) -> int:
    """Return 1, 2 or 4. With given widths, the patches do the halvings that the stages leave."""
    if options.widths:
        halvings_left = halvings - (len(options.widths) - 1)
        return 2 ** min(2, max(0, halvings_left))
    if on_cpu and image.side <= _LARGEST_SIDE_WITHOUT_PATCHES:
        return 1
    return 2 if image.side < SMALLEST_SIDE_FOR_4X4_PATCHES else 4


def _cpu_unet_widths(image: ImageSpec, budget: Budget, patch_size: int, stages: int) -> tuple[int, ...]:
    finest, middle, bottom = _CPU_UNET_WIDTHS[budget]
    if patch_size > 1:
        finest = middle
    elif image.channels > 1:
        finest += _WIDTH_FOR_COLOUR
    return finest, *[middle] * (stages - 2), bottom


def _resolve_ddpm_unet(options: NetworkOptions, image: ImageSpec, *, on_cpu: bool) -> DdpmUNetSpec:
    first_width = _CPU_DDPM_UNET_FIRST_WIDTH if on_cpu else _GPU_FIRST_WIDTH
    default_stages = max(2, 1 + _halvings(image.side, _DDPM_UNET_BOTTOM_SIDE))
    widths = options.widths or _doubling_widths(first_width, default_stages, most_doublings=1)

    attention_stages = options.attention_stages
    if attention_stages is None:
        lowest, highest = _DDPM_UNET_ATTENTION_SIDES
        attention_stages = tuple(stage for stage in range(len(widths)) if lowest <= image.side / 2**stage < highest)
    if any(stage >= len(widths) for stage in attention_stages):
        raise TrainerError(f"--attention-stages counts from 0, and --widths makes only {len(widths)} stages.")
    return DdpmUNetSpec(
        widths=widths,
        res_blocks=options.res_blocks or _default_res_blocks(on_cpu=on_cpu),
        attention_stages=attention_stages,
        dropout=options.dropout,
        activation_checkpointing=options.activation_checkpointing,
    )


def _resolve_transformer(options: NetworkOptions, image: ImageSpec, *, on_cpu: bool) -> TransformerSpec:
    width, depth = _CPU_TRANSFORMER if on_cpu else _GPU_TRANSFORMER
    widths = options.widths or (width,)
    if len(widths) > 1 or options.depth == 0:
        raise TrainerError("A transformer takes one number for --widths and a --depth of 1 or more.")
    return TransformerSpec(
        widths=widths,
        patch_size=options.patch_size or 2 ** _halvings_to_tokens(image, on_cpu=on_cpu),
        depth=options.depth or depth,
        dropout=options.dropout,
        activation_checkpointing=options.activation_checkpointing,
    )


def _default_res_blocks(*, on_cpu: bool) -> int:
    return 1 if on_cpu else 2


def _doubling_widths(first: int, stages: int, most_doublings: int) -> tuple[int, ...]:
    return tuple(first * 2 ** min(stage, most_doublings) for stage in range(stages))


def _halvings_to_tokens(image: ImageSpec, *, on_cpu: bool) -> int:
    """Return how often the image's side is halved on the way to the tokens: at least once."""
    return max(1, _halvings(image.side, _CPU_TOKEN_SIDE if on_cpu else _GPU_TOKEN_SIDE))


def _halvings(side: float, limit: float) -> int:
    """Return how many halvings bring a side down to `limit`."""
    return next(halvings for halvings in count() if side / 2**halvings <= limit)
