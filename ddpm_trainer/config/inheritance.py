"""Which settings a fine-tune takes from its base model."""

from collections.abc import Sequence
from dataclasses import replace

from ddpm_trainer.config.autoencoder import AutoencoderOptions
from ddpm_trainer.config.conditioning import ConditioningOptions
from ddpm_trainer.config.data import ImageSpec, ReadingOptions
from ddpm_trainer.config.fine_tuning import BaseSpec, FineTuningOptions, resolve_base, resolve_lora
from ddpm_trainer.config.flat import FlatSettings, without
from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.networks import NetworkOptions, NetworkSpec
from ddpm_trainer.config.objectives import FlowSpec, ObjectiveOptions, usual_noise_shift
from ddpm_trainer.config.perceptual import PerceptualOptions
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.config.section import fields_of, flag
from ddpm_trainer.config.update import UpdateOptions
from ddpm_trainer.errors import TrainerError

_FREE_TO_CHANGE = {"dropout", "augment", "activation_checkpointing", "condition_dropout", "min_snr", "huber_delta"}

_DICTATED = {*fields_of((NetworkOptions, ObjectiveOptions, ConditioningOptions)), "channels"} - _FREE_TO_CHANGE
"""What the base's weights depend on. A fine-tune cannot say otherwise."""

_FREE_AT_ANOTHER_SIZE = {"noise_shift", "mixture_first", "mixture_clusters"}
"""At another image size the mixture is fitted again, so it can go on leading as the base's did."""

_OF_INPUTS = {"condition", "condition_channels", "condition_white", "condition_ranges", "condition_filter", "degrade"}
_ONLY_FROM_SCRATCH = {"repa_loss"}
"""REPA hurries a network toward features that a trained one has already."""

_SUGGESTED = {
    *(fields_of((SamplingOptions, PerceptualOptions)).keys() - _ONLY_FROM_SCRATCH),
    *_FREE_TO_CHANGE,
    *_OF_INPUTS,
    "image_size",
    "class_conditional",
}
"""What a fine-tune takes from its base unless it says otherwise."""


def inherit(options: Layers, base: ModelSpec | None) -> Layers:
    """Return a launch's options with its base model's under them. The lowest given layer, the recipe, gives way.

    A resumed fine-tune may have no use for its base, and then its own stored settings stand in for it.
    """
    if base is None and resolve_base(options.stored.section(FineTuningOptions)) is None:
        return options
    of_base = base.to_flat() if base else options.stored.flat
    recipe, *chosen = options.given
    if of_base.get("mixture_clusters") == 0 and not any(layer.flat.get("mixture_clusters") for layer in chosen):
        # Whether a base got a mixture may have been a default, so a script cannot know that there is none to lead.
        chosen = [Layer(without(layer.flat, "mixture_first")) for layer in chosen]
    dictated = dictated_by(of_base)
    inherited = dictated | _SUGGESTED
    if base and (image := _resized_images(chosen, base)):
        _refuse_a_lora_at_another_size(options)
        of_base |= _at_another_size(base, image)
        dictated -= _FREE_AT_ANOTHER_SIZE
        inherited |= _FREE_AT_ANOTHER_SIZE
    for layer in chosen:
        _refuse_contradictions(layer, of_base, dictated)
        _refuse_additions(layer, of_base)

    if "network" in of_base:  # --vae may say where it has moved to, and its fingerprint is checked
        inherited |= AutoencoderOptions.model_fields.keys()
    if options.section(UpdateOptions).is_adaptive:
        inherited.remove("critic_loss")  # a critic needs a learning rate of its own
    rest_of_recipe = Layer(without(recipe.flat, *inherited))
    lowest = options.stored.flat or {key: value for key, value in of_base.items() if key in inherited}
    return replace(options, given=(rest_of_recipe, *chosen), stored=Layer(lowest))


def with_base(options: Layers, base: BaseSpec) -> Layers:
    """Return the options with a record of the base that --from has led to."""
    return replace(options, given=(*options.given, Layer(base.to_flat())))


def dictated_by(of_base: FlatSettings) -> set[str]:
    """Return the settings that a fine-tune of this model cannot change."""
    dictated = set(_DICTATED)
    if of_base.get("mixture_clusters"):
        # The mixture is of the old images, so by default the network is free to overrule it at any noise.
        dictated.remove("mixture_first")
    return dictated


def must_be_stretched(base: ModelSpec, image_size: tuple[int, int]) -> bool:
    """Return whether a model has weights for each position, and for images of another size than this."""
    has_positions = isinstance(base.backbone, NetworkSpec) and base.backbone.has_weights_per_position
    return has_positions and image_size != base.image.image_size


def _resized_images(chosen: Sequence[Layer], base: ModelSpec) -> ImageSpec | None:
    """Return the images of a fine-tune whose size its base must be stretched to."""
    sizes = [size for layer in chosen if (size := layer.section(ReadingOptions).image_size)]
    if not sizes or not must_be_stretched(base, sizes[-1]):
        return None
    return replace(base.image, image_size=sizes[-1])


def _refuse_a_lora_at_another_size(options: Layers) -> None:
    if resolve_lora(options.section(FineTuningOptions), has_base=True):
        raise TrainerError(
            "A LoRA keeps its base's weights, so the model of --from decides --image-size. Leave it out."
        )


def _at_another_size(base: ModelSpec, image: ImageSpec) -> FlatSettings:
    """Return a noise shift that hides as much of these images as the base's hid of its own."""
    if not isinstance(base.objective, FlowSpec):
        return {}
    diffused = base.autoencoder.latents_of(image) if base.autoencoder else image
    growth = usual_noise_shift(diffused.side) / usual_noise_shift(base.diffused.side)
    return {"noise_shift": growth * base.objective.noise_shift}


def _refuse_contradictions(layer: Layer, of_base: FlatSettings, dictated: set[str]) -> None:
    for key, value in layer.flat.items():
        if key in dictated and value != of_base.get(key):
            its_value = f" ({of_base[key]})" if key in of_base else ""
            raise TrainerError(f"The model of --from decides {flag(key)}{its_value}. Leave it out.")


def _refuse_additions(layer: Layer, of_base: FlatSettings) -> None:
    """Raise for an autoencoder or for input images that the base has no place for."""
    is_pipeline = "network" not in of_base
    is_text_to_image = "train_text_encoder" in of_base
    if "vae" in layer.flat and "vae" not in of_base and not is_text_to_image:
        raise TrainerError("The model of --from works in pixels, so it cannot take a --vae.")
    if is_pipeline and (asked := layer.flat.keys() & {"condition", "condition_data", "condition_column"}):
        raise TrainerError(f"{flag(min(asked))} cannot be added to a diffusers model.")
