"""Which new models can begin from the network that comes with the package. docs/head-start.md describes it."""

from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.networks import NetworkOptions
from ddpm_trainer.config.section import FlatSettings, flag
from ddpm_trainer.errors import TrainerError

SIDE = 64
"""Of the images that it was trained on."""

SETTINGS: FlatSettings = {
    "network": "unet",
    "widths": [48, 64, 128],
    "patch_size": 2,
    "res_blocks": 1,
    "depth": 3,
    "token_mixer": "gate",
    "early_head": False,
    "objective": "flow",
    "clean_output": False,
}
"""What its weights depend on."""

LARGEST_SIDE = 256
"""Its gates have a weight for each pair of tokens, and this side has 1,024 tokens."""

_FACTORS_OF_SIZE = ("base_width", "base_depth", "token_side", "smallest_patch")


def with_head_start(options: Layers, clusters: int) -> Layers:
    """Return a new network's options with the head start's sizes, or without a head start that cannot apply.

    `clusters` are those of its mixture, unless it names a number.
    """
    if not options.section(NetworkOptions).head_start:
        return options
    obstacle = _obstacle_in_settings(options) or _obstacle_in_data(options, clusters)
    _refuse_if_typed(options, obstacle)
    options = options.with_values_of(Layer(), ["head_start_fingerprint"])  # which another run's config.toml has
    return options.with_found({"head_start": False} if obstacle else SETTINGS)


def refuse_contradicted_head_start(options: Layers) -> None:
    """Raise if other settings rule out a --head-start. This can be asked before the data is read."""
    _refuse_if_typed(options, _obstacle_in_settings(options))


def _refuse_if_typed(options: Layers, obstacle: str | None) -> None:
    if obstacle and options.given[-1].flat.get("head_start"):  # a flag, and not a line of a run's config.toml
        raise TrainerError(f"--head-start {obstacle}.")


def _obstacle_in_settings(options: Layers) -> str | None:
    given = options.merged_given.flat
    for key, value in SETTINGS.items():
        if given.get(key, value) != value:
            spelt = ",".join(map(str, value)) if isinstance(value, list) else value
            return f"needs {flag(key)} {spelt}" if value else f"cannot go with {flag(key)}"
    if factors := [key for key in _FACTORS_OF_SIZE if key in options.typed.flat]:
        return f"has one size, so it cannot go with {factors[0]}"
    return None


def _obstacle_in_data(options: Layers, clusters: int) -> str | None:
    spec = ModelSpec(options.merged)
    if spec.autoencoder or spec.conditioning.inputs or spec.image.channels not in (1, 3):
        return "is for new grey or colour images, without --vae"
    if spec.image.side > LARGEST_SIDE:
        return f"is for images of up to {LARGEST_SIDE} pixels"
    if not ModelSpec(Layer({"mixture_clusters": clusters} | options.merged.flat)).mixture:
        return "needs a mixture, which is what its network corrects. Give --perceptual or --mixture-clusters"
    return None
