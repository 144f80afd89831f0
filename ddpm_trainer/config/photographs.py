"""The defaults for colour photographs: the perceptual losses, with noise levels and a sampler to suit.

docs/photographs.md has what they rest on, and docs/speed.md has it for large photographs.
"""

from ddpm_trainer.config.data import ImageSpec
from ddpm_trainer.config.flat import FlatSettings, select
from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.objectives import ObjectiveOptions, usual_noise_shift
from ddpm_trainer.config.perceptual import PerceptualOptions
from ddpm_trainer.config.update import UpdateOptions

CPU_BATCH_SIZE = 16
COST_OF_AN_EXAMPLE = 3
"""Its time with the perceptual losses, in examples without them."""

_LOSSES = {"feature_loss": 0.5, "critic_loss": 0.06}
_REPA_WEIGHT = 2.0

_LARGEST_SIDE_OF_A_THUMBNAIL = 40
_LARGEST_SIDE_WITHOUT_HATCHING = 80
_LARGEST_MIDDLING_SIDE = 96
_NOISE_SHIFT_FACTOR = 1.6  # sampling ends early, so little training is spent on the lowest noise
_NETWORK_TAKES_OVER_AT = 0.85
_FINAL_NOISE = 0.3
_MIXTURE_STEPS = 15
_SAMPLER = {"sampler": "ddim", "eta": 0.75}


def are_photographs(image: ImageSpec) -> bool:
    """Return whether images are in colour, and large enough for the frozen network to make something of."""
    return image.channels == 3 and image.side > _LARGEST_SIDE_OF_A_THUMBNAIL


def are_large_photographs(image: ImageSpec) -> bool:
    """Return whether images are in colour, and so large that a CPU sees few of them, and a mixture says little."""
    return are_photographs(image) and image.side > _LARGEST_MIDDLING_SIDE


def would_get_hatching(image: ImageSpec) -> bool:
    """Return whether images are so large that a short run with the perceptual losses covers them in strokes."""
    return image.side > _LARGEST_SIDE_WITHOUT_HATCHING


def has_chosen_a_method(options: Layers) -> bool:
    """Return whether the user has named a recipe, a network, an objective or any of its options."""
    recipe, chosen = options.given[0], options.merged.flat
    return bool(recipe.flat or "network" in chosen or select(chosen, ObjectiveOptions))


def leaves_room_for_photograph_defaults(options: Layers) -> bool:
    """Return whether the user has left open how the model is trained.

    An adaptive optimizer is a choice of its own too, since it cannot give a critic another learning rate.
    """
    chosen = options.merged.flat
    keeps_a_loss = any(chosen.get(key, weight) for key, weight in _LOSSES.items())
    conflicts = has_chosen_a_method(options) or options.section(UpdateOptions).is_adaptive
    return keeps_a_loss and chosen.get("mixture_first", True) and not conflicts


def leaves_the_mixture_open(options: Layers) -> bool:
    """Return whether the user has named no method, no perceptual loss and no setting of the mixture."""
    names_the_mixture = any(key.startswith("mixture_") for key in options.merged.flat)
    return not (has_chosen_a_method(options) or names_a_perceptual_loss(options) or names_the_mixture)


def names_a_perceptual_loss(options: Layers) -> bool:
    """Return whether the user has asked for the losses, which then cannot be left out for want of their network."""
    return any(select(options.merged.flat, PerceptualOptions).values())


def photograph_defaults(settings: Layer, image: ImageSpec) -> FlatSettings:
    """Return the defaults, to be laid under the settings."""
    defaults: FlatSettings = {
        **_LOSSES,
        "repa_loss": _REPA_WEIGHT,
        "noise_shift": _NOISE_SHIFT_FACTOR * usual_noise_shift(image.side),
        "mixture_until": _NETWORK_TAKES_OVER_AT,
        "mixture_steps": _MIXTURE_STEPS,
        "final_noise": _FINAL_NOISE,
    }
    return defaults if "sampler" in settings.flat else defaults | _SAMPLER
