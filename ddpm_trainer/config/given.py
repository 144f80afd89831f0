"""What a launch asks for, as layers: the flags of `ddpm-trainer train`, or the keywords of `Trainer`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from ddpm_trainer.config.autoencoder import AutoencoderOptions
from ddpm_trainer.config.conditioning import ConditioningOptions
from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.config.evaluation import FeatureOptions, MilestoneScoreOptions
from ddpm_trainer.config.fine_tuning import FineTuningOptions
from ddpm_trainer.config.flat import FlatSettings, select, without
from ddpm_trainer.config.inputs import InputOptions
from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.networks import NetworkOptions
from ddpm_trainer.config.objectives import ObjectiveOptions
from ddpm_trainer.config.output import OutputOptions
from ddpm_trainer.config.perceptual import PerceptualOptions
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.config.schedule import ScheduleOptions
from ddpm_trainer.config.section import DERIVED, FIXED, TRANSIENT, PathText, Section, Sections, fields_of
from ddpm_trainer.config.text import TextOptions
from ddpm_trainer.config.toml import read_config, read_recipe
from ddpm_trainer.config.update import UpdateOptions, UserOptimizerSpec
from ddpm_trainer.core.locations import absolute_data, is_hub_model
from ddpm_trainer.errors import TrainerError


class BulkOptions(Section):
    """Settings in bulk. Precedence: defaults < the stored run < recipe < config < flags"""

    recipe: str | None = None
    """tiny, ddpm, 32px, 64px, 128px or 256px."""
    config: PathText | None = None
    """A TOML file whose keys are these flags' names. A run's config.toml is one."""


class FolderOptions(Section):
    """The run"""

    out: Annotated[PathText | None, TRANSIENT] = None
    """The run folder. Default: results/<name of the data>."""


LOOP_SECTIONS: Sections = (ScheduleOptions, UpdateOptions, OutputOptions, LaunchOptions)
"""The settings of `Trainer`."""

TRAIN_SECTIONS: Sections = (
    FolderOptions,
    ReadingOptions,
    UsageOptions,
    InputOptions,
    AutoencoderOptions,
    *LOOP_SECTIONS,
    NetworkOptions,
    ObjectiveOptions,
    PerceptualOptions,
    ConditioningOptions,
    SamplingOptions,
    FineTuningOptions,
    TextOptions,
    MilestoneScoreOptions,
    FeatureOptions,
)
"""The settings of `ddpm-trainer train`, in the order of its help."""

_DATA_KEYS = ("data", "val_data", "class_data", "condition_data", "val_condition_data")
_MODEL_KEYS = ("from_", "loss_network", "vae")

_SET_BY_AN_OPTIMIZER = ("betas", "weight_decay")
_SET_BY_A_SCHEDULER = ("lr", "group_lr", "lr_schedule", "warmup_steps", "warmup_epochs")


def from_flags(flags: Mapping[str, Any], read: Callable[[Path], FlatSettings] = read_config) -> Layers:
    """Return three layers: the recipe, the config file that the flags name, and the flags themselves.

    For a file that may be an old run's, `read` must be `storage.migrate.read_any_config`, which is a layer above this.
    """
    bulk = Layer.checked(select(flags, BulkOptions), (BulkOptions,)).section(BulkOptions)
    config = read(Path(bulk.config)) if bulk.config else {}
    recipe_name = config.get("recipe") if bulk.recipe is None else bulk.recipe
    recipe = {} if recipe_name is None else read_recipe(str(recipe_name))
    given = (
        Layer.checked(recipe, TRAIN_SECTIONS, f"the recipe {recipe_name}"),
        _portable(Layer.checked(without(config, "recipe"), TRAIN_SECTIONS, bulk.config)),
        _portable(Layer.checked(without(flags, *BulkOptions.model_fields), TRAIN_SECTIONS)),
    )
    return Layers(TRAIN_SECTIONS, given)


def _portable(layer: Layer) -> Layer:
    """Return a layer with absolute paths, and without what a config.toml has recorded of its own data and base."""
    fields = fields_of(TRAIN_SECTIONS)
    recorded = [key for key, field in fields.items() if FIXED in field.metadata and DERIVED in field.metadata]
    of_the_data = fields_of((InputOptions, AutoencoderOptions, TextOptions, NetworkOptions))
    recorded += [key for key, field in of_the_data.items() if DERIVED in field.metadata]
    flat = without(layer.flat, *recorded, "base")
    flat |= {key: absolute_data(flat[key]) for key in _DATA_KEYS if key in flat}
    flat |= {key: str(Path(flat[key]).absolute()) for key in _MODEL_KEYS if key in flat and not is_hub_model(flat[key])}
    return Layer(flat)


def from_keywords(keywords: Mapping[str, Any]) -> Layers:
    """Return one layer, of the keywords that a program gave to `Trainer`."""
    return Layers(LOOP_SECTIONS, (Layer.checked(keywords, LOOP_SECTIONS, "Trainer()"),))


def with_user_optimizer(options: Layers, optimizer: UserOptimizerSpec) -> Layers:
    """Return the options with the settings that a user's optimizer amounts to: its own rates, held constant.

    They join the highest layer, under what that says itself. Settings that would have no effect are refused.
    """
    *lower, highest = options.given
    overruled = (*_SET_BY_AN_OPTIMIZER, *(_SET_BY_A_SCHEDULER if optimizer.scheduler_name else ()))
    if ignored := [key for key in overruled if key in highest.flat]:
        raise TrainerError(f"{ignored[0]} would be ignored: with your own optimizer or scheduler, set it there.")

    implied: FlatSettings = {"lr_schedule": "constant"}
    if "warmup_epochs" not in highest.flat:
        implied["warmup_steps"] = 0
    if "lr" not in highest.flat:
        implied["lr"] = optimizer.default_rate(scale=1.0)
        if len(optimizer.initial_rates) > 1:
            implied["group_lr"] = dict(optimizer.initial_rates)
    return replace(options, given=(*lower, Layer(implied | highest.flat)))
