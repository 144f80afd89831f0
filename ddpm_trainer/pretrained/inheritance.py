"""Which settings a fine-tune takes from its base model."""

from ddpm_trainer.diffusion.settings import ObjectiveSettings, SamplingSettings
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.networks.settings import NetworkSettings
from ddpm_trainer.settings import Values, flag

_OPEN = {"dropout", "activation_checkpointing", "condition_dropout", "min_snr"}
_DICTATED = ({*NetworkSettings.model_fields, *ObjectiveSettings.model_fields} - _OPEN) | {"channels"}
_SUGGESTED = {*SamplingSettings.model_fields, *_OPEN, "image_size", "class_conditional"}


def inherit(given: list[Values], base: Values, check: bool) -> tuple[list[Values], Values]:
    """The given layers as they bear on a fine-tune, and the layer that the base puts under them.

    --from displaces what lower layers, such as a recipe, say of the model. Beside it or above, they must agree.
    """
    height = max((height for height, layer in enumerate(given) if "from_" in layer), default=0)
    displaced = _DICTATED | _SUGGESTED
    lower = [{key: value for key, value in layer.items() if key not in displaced} for layer in given[:height]]
    for key, value in (item for layer in given[height:] for item in layer.items() if check):
        if key in _DICTATED and value != base.get(key):
            own = f" ({base[key]})" if key in base else ""
            raise TrainerError(f"The model of --from decides {flag(key)}{own}. Leave it out.")
    return lower + given[height:], {key: value for key, value in base.items() if key in displaced}
