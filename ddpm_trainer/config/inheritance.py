"""Which settings a fine-tune takes from its base model."""

from ddpm_trainer.config.networks import NetworkSettings
from ddpm_trainer.config.objectives import ObjectiveSettings, SamplingSettings
from ddpm_trainer.config.section import Values, flag
from ddpm_trainer.errors import TrainerError

_OPEN = {"dropout", "activation_checkpointing", "condition_dropout", "min_snr", "huber_delta"}
_DICTATED = {*NetworkSettings.model_fields, *ObjectiveSettings.model_fields, "channels"} - _OPEN
_SUGGESTED = {*SamplingSettings.model_fields, *_OPEN, "image_size", "class_conditional"}


def inherit(recipe: Values, given: list[Values], base: Values) -> tuple[Values, Values]:
    """What is left of the recipe, which gives way to the base, and the layer that the base puts under all."""
    # The mixture is of the old images, so by default the network is free to overrule it at any noise.
    dictated = _DICTATED - ({"mixture_first"} if base.get("mixture_clusters") else set())
    if base.get("network") in ("unet", "transformer"):  # which have weights for each position
        dictated.add("image_size")
    for key, value in (item for layer in given for item in layer.items()):
        if key in dictated and value != base.get(key):
            own = f" ({base[key]})" if key in base else ""
            raise TrainerError(f"The model of --from decides {flag(key)}{own}. Leave it out.")
    inherited = dictated | _SUGGESTED
    kept = {key: value for key, value in recipe.items() if key not in inherited}
    return kept, {key: value for key, value in base.items() if key in inherited}
