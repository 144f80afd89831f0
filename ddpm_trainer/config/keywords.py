"""The keywords of `Images`, `Diffusion` and `Trainer`. Each is a flag of `ddpm-trainer train`, with underscores."""

from collections.abc import Mapping
from typing import Any

from ddpm_trainer.config.conditioning import ConditioningOptions
from ddpm_trainer.config.data import DataSpec, ReadingOptions, UsageOptions
from ddpm_trainer.config.evaluation import FeatureOptions, MilestoneScoreOptions
from ddpm_trainer.config.flat import plain, without
from ddpm_trainer.config.given import LOOP_SECTIONS, TRAIN_SECTIONS
from ddpm_trainer.config.inputs import InputOptions
from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.model import ModelSpec, resolve_model
from ddpm_trainer.config.networks import NetworkOptions
from ddpm_trainer.config.objectives import ObjectiveOptions
from ddpm_trainer.config.own_network import OwnNetworkOptions
from ddpm_trainer.config.perceptual import PerceptualOptions
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.config.section import DERIVED, Sections, fields_of
from ddpm_trainer.config.suggestions import suggestion
from ddpm_trainer.core.locations import absolute_model
from ddpm_trainer.errors import TrainerError

_SECTIONS: Sections = (*TRAIN_SECTIONS, OwnNetworkOptions)


def _keys(*sections: Any) -> list[str]:
    return [key for key, field in fields_of(sections).items() if DERIVED not in field.metadata]


KEYWORDS = {
    "Images": [key for key in _keys(ReadingOptions, UsageOptions, InputOptions) if key != "data"],
    "Diffusion": [
        *(key for key in _keys(ObjectiveOptions, ConditioningOptions, SamplingOptions) if key != "augment"),
        *(key for key in _keys(PerceptualOptions) if key not in ("perceptual", "repa_loss")),
        *(key for key in _keys(NetworkOptions) if key.startswith("mixture_")),
    ],
    "Trainer": [*_keys(*LOOP_SECTIONS, MilestoneScoreOptions, FeatureOptions), "phases"],
}


def _checked(keywords: Mapping[str, Any], caller: str) -> Layer:
    for key in keywords:
        if key not in KEYWORDS[caller]:
            owners = [f" It belongs to {owner}()." for owner, keys in KEYWORDS.items() if key in keys]
            hint = owners[0] if owners else suggestion(key, KEYWORDS[caller], str)
            raise TrainerError(f"Unknown setting {key} in {caller}().{hint}")
    return Layer.checked(keywords, _SECTIONS, f"{caller}()")


def image_options(keywords: Mapping[str, Any]) -> Layers:
    """Return the keywords of `Images`, checked."""
    return Layers(_SECTIONS, (_checked(keywords, "Images"),))


def with_location(options: Layers, location: Any, **defaults: Any) -> Layers:
    """Return the options of `Images` with where the images are, over any defaults that suit them."""
    return Layers(_SECTIONS, (Layer.checked({"data": location, **defaults}, _SECTIONS, "Images()"), *options.given))


def own_model(keywords: Mapping[str, Any], network_name: str, data: DataSpec) -> ModelSpec:
    """Return the model that the keywords of `Diffusion` describe, around a user's network."""
    given = _checked(keywords, "Diffusion").flat
    if "loss_network" in given:
        given["loss_network"] = absolute_model(given["loss_network"])
    return resolve_model(Layer(given | data.to_flat() | {"own_network": network_name}), base=None)


def request_of(keywords: Mapping[str, Any], data: DataSpec, model: ModelSpec | None, cache_dir: str | None) -> Layers:
    """Return what a program asks for, as if the data's and the model's settings had been in a config file."""
    given = _checked(keywords, "Trainer")
    if model is None and given.section(MilestoneScoreOptions).score_samples:
        raise TrainerError("score_samples needs a Diffusion model.")
    of_model = without(model.to_flat(), "mixture_screened") if model else {}  # which is a fact about a run's weights
    settled = of_model | data.to_flat() | plain(cache_dir=cache_dir)
    no_recipe = Layer()
    return Layers(_SECTIONS, (no_recipe, Layer(settled), given))
