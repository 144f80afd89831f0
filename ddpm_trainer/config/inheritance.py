"""Which settings a fine-tune takes from its base model."""

from dataclasses import replace
from pathlib import Path

from ddpm_trainer.config.conditioning import ConditioningOptions
from ddpm_trainer.config.data import ImageOptions, ReadingOptions, UsageOptions
from ddpm_trainer.config.fine_tuning import AutoencoderOptions, LoraOptions
from ddpm_trainer.config.inputs import describe_inputs
from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.model import (
    JUDGED_SIDE,
    ModelSpec,
    shifted_noise,
    small_image_noise,
    usual_loss_scale,
    usual_noise_shift,
)
from ddpm_trainer.config.networks import KindOptions, MixtureOptions, NetworkOptions
from ddpm_trainer.config.objectives import ObjectiveOptions, PerceptualOptions
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.config.section import DERIVED, FlatSettings, fields_of, flag, without
from ddpm_trainer.errors import TrainerError

_FREE_TO_CHANGE = {"dropout", "augment", "condition_dropout", "min_snr", "huber_delta"}

_OF_THE_WEIGHTS = fields_of((KindOptions, NetworkOptions, MixtureOptions, ObjectiveOptions, ConditioningOptions))
_DICTATED = {*_OF_THE_WEIGHTS, "channels", "with_masks"} - _FREE_TO_CHANGE - {"activation_checkpointing"}
"""What the base's weights depend on, or came from. A fine-tune cannot say otherwise."""

_FREE_AT_ANOTHER_SIZE = {"noise_shift", "mixture_first", "mixture_until", "mixture_clusters", "restore_colour"}
"""At another image size the mixture is fitted again, so it can go on leading as the base's did."""

_OF_INPUTS = {
    *("condition", "condition_filter", "degrade", "more_input_forms"),
    *("condition_channels", "condition_bits", "condition_bands", "condition_white", "condition_ranges"),
}
_ONLY_FROM_SCRATCH = {"repa_loss", "hidden_classes", "restore_colour"}
"""REPA hurries a network toward features that a trained one has already. The others describe the old images."""

_SUGGESTED = {
    *(fields_of((SamplingOptions, PerceptualOptions)).keys() - _ONLY_FROM_SCRATCH),
    *_FREE_TO_CHANGE,
    *_OF_INPUTS,
    "image_size",
    "bands",
    "crops",
    "class_conditional",
}
"""What a fine-tune takes from its base unless it says otherwise."""

OF_THE_MODEL = _DICTATED | _SUGGESTED | _ONLY_FROM_SCRATCH | {"mixture_first"}
"""What no recipe says for a fine-tune."""

_WAY_OF_READING = {"fit", "background", "resize_filter", "largest_side", "flip", "shift", "condition_column"}
_SHOWN_IF_KEPT = ("data", "condition_data", "fit", "background", "resize_filter", "largest_side", "flip", "shift")
_OF_THE_SAME_DATA = {
    *(key for key, field in fields_of((ReadingOptions, UsageOptions)).items() if DERIVED not in field.metadata),
    *("condition_data", "more_condition_data", "val_condition_data"),
} - {"image_size"}


def kept_from_its_run(typed: Layer, run: Layer, places: FlatSettings | None) -> FlatSettings:
    """Return what a fine-tune of one of our runs takes of that run's data: its way of reading, or all of it.

    `places` say where that data was last seen. They are None for an export, which knows nothing of its data.
    """
    data, knows_its_data, run = typed.flat.get("data"), places is not None, Layer(run.flat | (places or {}))
    if data is None and not knows_its_data:
        raise TrainerError("An export does not say what it was trained on. Give --data.")
    is_the_same = knows_its_data and (data is None or _is_the_same_place(data, run.flat.get("data")))
    kept = {
        key: value for key, value in run.flat.items() if key in (_OF_THE_SAME_DATA if is_the_same else _WAY_OF_READING)
    }
    if typed.flat.get("crops") is False:
        kept.pop("largest_side", None)
    inputs = ModelSpec(run).conditioning.inputs
    if (
        inputs
        and not inputs.condition
        and not (kept | typed.flat).keys() & {"condition", "condition_data", "condition_column"}
    ):
        raise TrainerError("The model of --from was trained on pairs. Give the inputs of --data as --condition-data.")
    return kept


def _is_the_same_place(typed: str, stored: str | None) -> bool:
    return stored is not None and Path(typed).resolve() == Path(stored).resolve()


def as_flags(kept: FlatSettings, typed: Layer) -> list[str]:
    """Return those of the kept settings that change what the model sees, as a user would have typed them."""
    usual = ReadingOptions().stored() | UsageOptions().stored()
    shown = [key for key in _SHOWN_IF_KEPT if key not in typed.flat and kept.get(key) not in (None, usual.get(key))]
    return [flag(key) if kept[key] is True else f"{flag(key)} {kept[key]}" for key in shown]


def inherit(options: Layers, base: ModelSpec, of_its_data: FlatSettings | None = None) -> Layers:
    """Return a launch's options with its base model's, and with those `of_its_data`, as their defaults.

    A resumed fine-tune may have no use for its base, and then it stands in for that itself.
    """
    of_base = base.settings.flat
    recipe, *typed = options.given
    dictated = dictated_by(base)
    inherited = dictated | _SUGGESTED
    if base.kind == "text-to-image":  # a single file may not state these, so its job judges them
        dictated -= {"prediction", "zero_terminal_snr", "noise_shift"}
    size = options.typed.section(ImageOptions).image_size
    if size and must_be_stretched(base, size):
        if options.section(LoraOptions).lora_rank:
            raise TrainerError(
                "A LoRA keeps its base's weights, so the model of --from decides --image-size. Leave it out."
            )
        of_base = of_base | _at_another_size(base, base.but(image_size=size))
        dictated -= _FREE_AT_ANOTHER_SIZE
        inherited |= _FREE_AT_ANOTHER_SIZE
    if options.section(LoraOptions).lora_rank and base.conditioning.augment == "auto":
        of_base = of_base | {"augment": 0.0}  # its layer for warps may be untrained, and a LoRA leaves it frozen
    if base.conditioning.hidden_classes:
        of_base = without(of_base, "guidance", "guidance_interval")  # which were chosen for those
    _refuse_contradictions(options, base, dictated)

    if base.kind == "network":  # --vae may say where it has moved to, and its fingerprint is checked
        inherited |= AutoencoderOptions.model_fields.keys()
    values = (of_its_data or {}) | {key: value for key, value in of_base.items() if key in inherited}
    defaults = Layer({} if options.stored.flat else values)
    return replace(options, given=(Layer(without(recipe.flat, *OF_THE_MODEL)), *typed), defaults=defaults)


def _at_another_size(base: ModelSpec, grown: ModelSpec) -> FlatSettings:
    """Return the noise that hides as much of the new images as the base's hid of its own, and their enlargement."""
    scale = base.settings.section(PerceptualOptions).loss_scale
    judged_side = scale * base.image.side if scale > 1 else JUDGED_SIDE  # a base that was not enlarged tells nothing
    values: FlatSettings = {"loss_scale": usual_loss_scale(grown.image.side, judged_side)}
    before, after = (small_image_noise(each.diffused.side, base.objective.least_noise_factor) for each in (base, grown))
    below_64 = after / before
    values["final_noise"] = shifted_noise(base.sampling.final_noise, below_64)
    if base.mixture:
        values["mixture_until"] = shifted_noise(base.mixture.mixture_until, below_64)
    if shift := base.objective.noise_shift:
        above_64 = usual_noise_shift(grown.diffused.side) / usual_noise_shift(base.diffused.side)
        values["noise_shift"] = below_64 * above_64 * shift
    return values


def dictated_by(base: ModelSpec) -> set[str]:
    """Return the settings that a fine-tune of this model cannot change."""
    # A mixture is of the old images, so by default the network is free to overrule it at any noise.
    return _DICTATED - {"mixture_first"} if base.mixture else set(_DICTATED)


def must_be_stretched(base: ModelSpec, image_size: tuple[int, int]) -> bool:
    """Return whether a model has weights for each position, and for images of another size than this."""
    has_positions = base.kind == "network" and base.network.has_weights_per_position
    return has_positions and image_size != base.image.image_size


def _refuse_contradictions(options: Layers, base: ModelSpec, dictated: set[str]) -> None:
    """Raise for a typed setting that the base decides, and for an autoencoder or inputs that it has no place for."""
    typed, of_base, known = options.typed.flat, base.settings.flat, fields_of(options.sections)
    for key, value in typed.items():
        if key in dictated and value != of_base.get(key, known[key].default):
            its_value = f" ({of_base[key]})" if key in of_base else ""
            raise TrainerError(f"The model of --from decides {flag(key)}{its_value}. Leave it out.")
    if typed.get("hidden_classes"):
        raise TrainerError("--hidden-classes is for a run without --from.")
    if "vae" in typed and not base.autoencoder and base.kind != "text-to-image":
        raise TrainerError("The model of --from works in pixels, so it cannot take a --vae.")
    if base.is_pipeline and (asked := typed.keys() & {"condition", "condition_data", "condition_column"}):
        raise TrainerError(f"{flag(min(asked))} cannot be added to a diffusers model.")
    if base.is_pipeline and typed.get("class_conditional"):
        raise TrainerError("--class-conditional cannot be added to a diffusers model.")


def refuse_unlike_its_base(spec: ModelSpec, base: ModelSpec) -> None:
    """Raise if a fine-tune, now that its data is known, is told things that its base's weights have no place for."""
    theirs, ours = describe_inputs(base.conditioning.inputs), describe_inputs(spec.conditioning.inputs)
    if theirs != ours:
        raise TrainerError(f"The model of --from was trained with {theirs}, and cannot go on with {ours}.")
    if spec.conditioning.augment and spec.lora and base.conditioning.augment in (0, "auto"):
        raise TrainerError("--augment needs a layer to be trained, which a LoRA leaves frozen. --flip can do.")
