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


def with_head_start(options: Layers, clusters: int) -> Layers:
    """Return a new network's options with the head start's sizes, or without a head start that cannot apply.

    `clusters` are those of its mixture, unless it names a number.
    """
    if not options.section(NetworkOptions).head_start:
        return options
    obstacle = _obstacle(options, clusters)
    if obstacle and options.typed.flat.get("head_start"):
        raise TrainerError(f"--head-start {obstacle}.")
    if obstacle:
        return options.with_found({"head_start": False})
    return options.with_found(SETTINGS)


def _obstacle(options: Layers, clusters: int) -> str | None:
    given, spec = options.merged_given.flat, ModelSpec(options.merged)
    for key, value in SETTINGS.items():
        if given.get(key, value) != value:
            spelt = ",".join(map(str, value)) if isinstance(value, list) else value
            return f"needs {flag(key)} {spelt}" if value else f"cannot go with {flag(key)}"
    if spec.autoencoder or spec.conditioning.inputs or spec.image.channels not in (1, 3):
        return "is for new grey or colour images, without --vae"
    if spec.image.side > LARGEST_SIDE:
        return f"is for images of up to {LARGEST_SIDE} pixels"
    if not ModelSpec(Layer({"mixture_clusters": clusters} | options.merged.flat)).mixture:
        return "needs a mixture, which is what its network corrects"
    return None
