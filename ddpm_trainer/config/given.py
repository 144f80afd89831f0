"""What a launch asks for, as layers: the flags of `ddpm-trainer train`, or the keywords of the Python API."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from ddpm_trainer.config.conditioning import ConditioningOptions, TextOptions
from ddpm_trainer.config.data import DataSpec, ReadingOptions, UsageOptions
from ddpm_trainer.config.fine_tuning import AutoencoderOptions, FineTuningOptions, LoraOptions
from ddpm_trainer.config.formulas import ScalingOptions
from ddpm_trainer.config.inputs import InputOptions
from ddpm_trainer.config.launch import LaunchOptions, OutputOptions
from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.networks import KindOptions, MixtureOptions, NetworkOptions
from ddpm_trainer.config.objectives import ObjectiveOptions, PerceptualOptions
from ddpm_trainer.config.recipe import RecipeOptions, own_values
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.config.schedule import ScheduleOptions
from ddpm_trainer.config.scores import FeatureOptions, MilestoneScoreOptions
from ddpm_trainer.config.section import (
    DERIVED,
    FIXED,
    TRANSIENT,
    FlatSettings,
    PathText,
    Section,
    Sections,
    fields_of,
    without,
)
from ddpm_trainer.config.suggestions import suggestion
from ddpm_trainer.config.toml import read_config
from ddpm_trainer.config.update import UpdateOptions
from ddpm_trainer.core.locations import absolute_data, absolute_model, is_hub_model
from ddpm_trainer.errors import TrainerError


class FolderOptions(Section):
    """The run"""

    out: Annotated[PathText | None, TRANSIENT] = None
    """The run folder. Default: results/<name of the data>."""


LOOP_SECTIONS: Sections = (ScheduleOptions, UpdateOptions, OutputOptions, LaunchOptions)
"""The settings of `Trainer`."""

TRAIN_SECTIONS: Sections = (
    RecipeOptions,
    FolderOptions,
    ReadingOptions,
    UsageOptions,
    InputOptions,
    AutoencoderOptions,
    *LOOP_SECTIONS,
    KindOptions,
    NetworkOptions,
    MixtureOptions,
    ObjectiveOptions,
    PerceptualOptions,
    ConditioningOptions,
    SamplingOptions,
    FineTuningOptions,
    LoraOptions,
    TextOptions,
    MilestoneScoreOptions,
    FeatureOptions,
    ScalingOptions,
)
"""The settings of `ddpm-trainer train`, in the order of its help."""

DATA_KEYS = ("data", "val_data", "class_data", "condition_data", "val_condition_data")
_MODEL_KEYS = ("from_", "loss_network", "vae")

_SET_BY_AN_OPTIMIZER = ("betas", "weight_decay")
_SET_BY_A_SCHEDULER = ("lr", "group_lr", "lr_schedule", "warmup_steps", "warmup_epochs")


def _keywords(*sections: type[Section], but: tuple[str, ...] = ()) -> list[str]:
    return [key for key, field in fields_of(sections).items() if DERIVED not in field.metadata and key not in but]


KEYWORDS = {
    "Images": _keywords(ReadingOptions, UsageOptions, InputOptions, but=("data",)),
    "Diffusion": _keywords(
        *(ObjectiveOptions, ConditioningOptions, SamplingOptions, PerceptualOptions, MixtureOptions),
        but=("augment", "repa_loss", "internal_guidance"),
    ),
    "Trainer": [*_keywords(*LOOP_SECTIONS, MilestoneScoreOptions, FeatureOptions), "phases"],
}
"""What each class of the Python API takes. Each keyword is a flag of `train`, with underscores."""


def from_flags(flags: Layer | Mapping[str, Any], read: Callable[[Path], FlatSettings] = read_config) -> Layers:
    """Return three layers: any named recipe, the config file that the flags name, and the flags themselves.

    For a file that a run may have written, `read` must be `storage.migrate.read_any_config`, a layer above this.
    """
    of_flags = flags if isinstance(flags, Layer) else Layer.checked(flags, TRAIN_SECTIONS)
    path = of_flags.section(RecipeOptions).config
    config = Layer.checked(without(read(Path(path)), "config"), TRAIN_SECTIONS, path) if path else Layer()
    if (network := config.flat.get("own_network")) and "network" not in of_flags.flat:
        raise TrainerError(f"{path} is of your own network, {network}. Name its file with --network FILE.py:CLASS.")
    name = config.under(of_flags, TRAIN_SECTIONS).section(RecipeOptions).recipe
    recipe = Layer() if name is None else Layer.checked(own_values(name), TRAIN_SECTIONS, f"the recipe {name}")
    return Layers(TRAIN_SECTIONS, (recipe, _portable(config), _portable(of_flags)))


def _portable(layer: Layer) -> Layer:
    """Return a layer with absolute paths, and without what a config.toml has recorded of its own data and base."""
    fields = fields_of(TRAIN_SECTIONS)
    recorded = [key for key, field in fields.items() if FIXED in field.metadata and DERIVED in field.metadata]
    of_the_data = fields_of((InputOptions, AutoencoderOptions, TextOptions, MixtureOptions))
    recorded += [key for key, field in of_the_data.items() if DERIVED in field.metadata]
    flat = without(layer.flat, *recorded, "base")
    flat |= {key: absolute_data(flat[key]) for key in DATA_KEYS if key in flat}
    flat |= {key: str(Path(flat[key]).absolute()) for key in _MODEL_KEYS if key in flat and not is_hub_model(flat[key])}
    return Layer(flat)


def checked_keywords(keywords: Mapping[str, Any], caller: str) -> Layer:
    """Return the keywords that a program has given to a class of the Python API."""
    for key in keywords:
        if key not in KEYWORDS[caller]:
            owners = [f" It belongs to {owner}()." for owner, keys in KEYWORDS.items() if key in keys]
            hint = owners[0] if owners else suggestion(key, KEYWORDS[caller], str)
            raise TrainerError(f"Unknown setting {key} in {caller}().{hint}")
    return Layer.checked(keywords, TRAIN_SECTIONS, f"{caller}()")


def from_program(*layers: Layer) -> Layers:
    """Return what a program asks for, which is never a recipe."""
    return Layers(TRAIN_SECTIONS, (Layer(), *layers))


def with_user_optimizer(options: Layers, rates: Mapping[str, float], *, has_scheduler: bool) -> Layers:
    """Return the options with the settings that a user's optimizer amounts to: its own `rates`, held constant.

    They join the highest layer, under what that says itself. Settings that would have no effect are refused.
    """
    *lower, highest = options.given
    overruled = (*_SET_BY_AN_OPTIMIZER, *(_SET_BY_A_SCHEDULER if has_scheduler else ()))
    if ignored := [key for key in overruled if key in highest.flat]:
        raise TrainerError(f"{ignored[0]} would be ignored: with your own optimizer or scheduler, set it there.")

    implied: FlatSettings = {"lr_schedule": "constant"}
    if "warmup_epochs" not in highest.flat:
        implied["warmup_steps"] = 0
    if "lr" not in highest.flat:
        implied["lr"] = next(iter(rates.values())) or 1.0  # a peak must be above zero
        if len(rates) > 1:
            implied["group_lr"] = dict(rates)
    return replace(options, given=(*lower, Layer(implied | highest.flat)))


def own_model(keywords: Mapping[str, Any], network_name: str, data: DataSpec) -> ModelSpec:
    """Return the model that the keywords of `Diffusion` describe, around a user's network."""
    given = checked_keywords(keywords, "Diffusion").flat
    if "loss_network" in given:
        given["loss_network"] = absolute_model(given["loss_network"])
    spec = ModelSpec.of(Layer(given | data.stored() | {"kind": "own-network", "own_network": network_name}))
    spec.settings.refuse_meaningless(Layer(given), TRAIN_SECTIONS)
    return spec
