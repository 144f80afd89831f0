"""The defaults that scale with the images or with the length of a new run. A recipe gives their factors.

docs/recipes.md has these formulas in words. None reads a timing, since one command must build one network on any
machine.
"""

import math
from itertools import count
from typing import Annotated, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ddpm_trainer.config.conditioning import PREVIEW_PROMPTS
from ddpm_trainer.config.data import ImageOptions, UsageOptions
from ddpm_trainer.config.fine_tuning import AutoencoderOptions
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.lengths import default_steps, steps_in_epoch
from ddpm_trainer.config.model import (
    JUDGED_SIDE,
    ModelSpec,
    shifted_noise,
    small_image_noise,
    usual_loss_scale,
    usual_noise_shift,
)
from ddpm_trainer.config.networks import NetworkOptions
from ddpm_trainer.config.objectives import ObjectiveOptions
from ddpm_trainer.config.schedule import PhaseOptions, ScheduleOptions
from ddpm_trainer.config.section import AUTO, DERIVED, TRANSIENT, FlatSettings, Section
from ddpm_trainer.config.update import UpdateOptions

_OF_A_RECIPE = (DERIVED, TRANSIENT)

_USUAL_SIDE = 64

_MOST_PATCHES_TO_A_SIDE = 40
_LARGEST_PATCH = 4
_DDPM_UNET_BOTTOM_SIDE = 7
_DDPM_UNET_ATTENTION_SIDES = (12, 24)  # around the paper's 16
_WIDTH_UNIT = 8

_MOST_CLUSTERS = 1024
_FEWEST_HIDDEN_CLASSES, _MOST_HIDDEN_CLASSES = 8, 32  # guidance among fewer costs more variety than it gains

_DOMAIN_GUIDANCE = 1.5
_MARGIN_OF_NOISE = 0.001  # which keeps a step at the end of an interval inside it, however it is rounded

# Wider layers sum more inputs, and need smaller steps.
_NARROW_WIDTH, _NARROW_RATE_SCALE = 64, 6

_FEWEST_CLASSES_FOR_FULL_ROWS, _MOST_CLASSES_SHOWN, _SAMPLES_PER_CLASS = 4, 10, 8


class ScalingOptions(Section):
    """What the formulas start from. Only a recipe or a config file can say these, and a run stores their results."""

    examples_per_minute: Annotated[PositiveFloat, *_OF_A_RECIPE] = AUTO
    """A rough guess, at 64 pixels and before any growth."""
    growth_minutes: Annotated[PositiveFloat, *_OF_A_RECIPE] = AUTO
    """The length above which the network grows."""
    most_growth: Annotated[float, Field(ge=1, le=16), *_OF_A_RECIPE] = 1.0
    base_width: Annotated[int, Field(gt=0, le=1024), *_OF_A_RECIPE] = AUTO
    base_depth: Annotated[int, Field(gt=0, le=32), *_OF_A_RECIPE] = AUTO
    token_side: Annotated[PositiveInt, *_OF_A_RECIPE] = AUTO
    """The most tokens to a side."""
    smallest_patch: Annotated[PositiveInt, *_OF_A_RECIPE] = 1
    images_per_cluster: Annotated[NonNegativeInt, *_OF_A_RECIPE] = 0
    """0 is no mixture."""
    images_per_hidden_class: Annotated[NonNegativeInt, *_OF_A_RECIPE] = 0
    """0 is no hidden classes."""
    hidden_guidance: Annotated[PositiveFloat, *_OF_A_RECIPE] = 1.0
    """The guidance of a model that has them."""
    last_guided_noise: Annotated[float, Field(ge=0, lt=1), *_OF_A_RECIPE] = 0.0
    """The least noise at which it is guided, at 64 pixels."""
    most_judged_side: Annotated[PositiveInt, *_OF_A_RECIPE] = JUDGED_SIDE
    """The frozen network sees small images enlarged, which makes it a finer judge and a dearer one. So their side grows
    with the run's length, from 64 up to this."""
    grain: Annotated[float, Field(ge=0, lt=1), *_OF_A_RECIPE] = 0.0
    """The size of the grain that a barely trained network leaves in pixels."""
    shift_factor: Annotated[PositiveFloat, *_OF_A_RECIPE] = 1.0
    first_noise: Annotated[float, Field(gt=0.8, le=1), *_OF_A_RECIPE] = 1.0
    last_noise: Annotated[float, Field(ge=0, lt=1), *_OF_A_RECIPE] = 0.0
    """The noise at which the network's first and last sampling steps begin, at 64 pixels."""
    lr_factor: Annotated[PositiveFloat, *_OF_A_RECIPE] = 1.0


class Counts(NamedTuple):
    """The size of a training set."""

    examples: int
    independent: int
    """Near duplicates count as one, and so do the images of one group."""


class Budget(NamedTuple):
    """What a run's length comes to."""

    growth: float
    """The factor on the network's width."""
    examples: float


def budget_of(settings: Layer, counts: Counts, batch_size: int) -> Budget:
    """Return the budget, with steps counted at this batch size."""
    scaling, schedule = settings.section(ScalingOptions), settings.section(ScheduleOptions)
    per_minute = scaling.examples_per_minute * _USUAL_SIDE / _diffused(settings).side
    phases: list[PhaseOptions] | list[ScheduleOptions] = schedule.phases or [schedule]
    in_epoch = batch_size * schedule.epoch_length if schedule.epoch_length else counts.examples
    examples = sum(batch_size * (phase.steps or 0) + in_epoch * (phase.epochs or 0) for phase in phases)
    examples = examples or batch_size * default_steps(steps_in_epoch(counts.examples, batch_size))
    minutes = schedule.minutes or examples / per_minute
    # Eight times the length pays for twice the width: that costs about four times as much, and twice the steps.
    growth = min(max(1.0, round(4 * (minutes / scaling.growth_minutes) ** (1 / 3)) / 4), scaling.most_growth)
    return Budget(growth, minutes * per_minute / growth if schedule.minutes else examples)


def new_network(settings: Layer, counts: Counts, usual_batch: int) -> FlatSettings:
    """Return the settings of one of our networks that starts from nothing."""
    scaling, image = settings.section(ScalingOptions), _diffused(settings)
    grain = 0.0 if settings.section(AutoencoderOptions).vae else scaling.grain
    budget = budget_of(settings, counts, usual_batch)  # so that --batch-size leaves the network alone
    noise_factor = small_image_noise(image.side, settings.section(ObjectiveOptions).least_noise_factor)
    judged_side = min(JUDGED_SIDE * budget.growth, scaling.most_judged_side)
    return sizes(settings, budget.growth) | {
        "mixture_clusters": clusters_for(counts, scaling.images_per_cluster),
        "mixture_first": "condition_channels" not in settings.flat,  # a mixture knows nothing of inputs
        "noise_shift": noise_factor * scaling.shift_factor * usual_noise_shift(image.side),
        "huber_delta": round(grain * (2 * budget.growth - 1), 3),  # a low one would cost a larger network detail
        "mixture_until": shifted_noise(scaling.first_noise, noise_factor),
        "final_noise": shifted_noise(scaling.last_noise or grain, noise_factor),
        "loss_scale": usual_loss_scale(ModelSpec(settings).image.side, judged_side),
        "augment": "auto",
        "hidden_classes": 0 if image.crops else _hidden_classes(counts, scaling.images_per_hidden_class),
    }


def _hidden_classes(counts: Counts, images_per_class: int) -> int:
    classes = min(_MOST_HIDDEN_CLASSES, counts.independent // images_per_class) if images_per_class else 0
    return classes if classes >= _FEWEST_HIDDEN_CLASSES else 0


def clusters_for(counts: Counts, images_per_cluster: int) -> int:
    return min(_MOST_CLUSTERS, counts.independent // images_per_cluster) if images_per_cluster else 0


def sizes(settings: Layer, growth: float) -> FlatSettings:
    """Return the sizes of the network that the settings name."""
    scaling, network, image = settings.section(ScalingOptions), settings.section(NetworkOptions), _diffused(settings)
    width, depth = _in_units(scaling.base_width * growth), round(scaling.base_depth * math.sqrt(growth))
    to_tokens = max(1, _halvings(image.side, scaling.token_side))
    match network.network:
        case "unet":
            patch = min(
                max(scaling.smallest_patch, 2 ** _halvings(image.side, _MOST_PATCHES_TO_A_SIDE)), _LARGEST_PATCH
            )
            stages = max(2, 1 + to_tokens - (patch.bit_length() - 1))
            # On single pixels, a stage has most of the work and little to carry.
            finest = width if patch > 1 else _in_units(width / 4) + _WIDTH_UNIT * (image.channels > 1)
            return {"widths": [finest, *[width] * (stages - 2), 2 * width], "patch_size": patch, "depth": depth}
        case "ddpm-unet":
            widths = network.widths or [width, *[2 * width] * max(1, _halvings(image.side, _DDPM_UNET_BOTTOM_SIDE))]
            lowest, highest = _DDPM_UNET_ATTENTION_SIDES
            attending = [stage for stage in range(len(widths)) if lowest <= image.side / 2**stage < highest]
            return {"widths": list(widths), "attention_stages": attending}
        case "transformer":
            return {"widths": [4 * width], "patch_size": 2**to_tokens, "depth": 2 * depth}


def training_of(spec: ModelSpec, settings: Layer) -> FlatSettings:
    """Return the learning rate, the guidance and the size of the grids that suit a model."""
    scaling = settings.section(ScalingOptions)
    scale = scaling.lr_factor
    if spec.kind == "network":
        scale *= _NARROW_RATE_SCALE * _NARROW_WIDTH / max(_NARROW_WIDTH, *spec.network.widths)
    values: FlatSettings = {"lr": settings.section(UpdateOptions).usual_rate(1.0 if spec.lora else scale)}
    if spec.conditioning.hidden_classes and spec.conditioning.can_be_guided:
        noise_factor = small_image_noise(spec.image.side, spec.objective.least_noise_factor)
        values["guidance"] = scaling.hidden_guidance
        # Guiding the mixture's steps too would push each class's overall colour and brightness to extremes.
        highest = min(1.0, round(spec.mixture.mixture_until + _MARGIN_OF_NOISE, 3)) if spec.mixture else 1.0
        lowest = shifted_noise(scaling.last_guided_noise, noise_factor)
        values["guidance_interval"] = [min(lowest, highest), highest]
    if spec.lora and spec.kind == "pipeline":  # which has no classifier-free guidance
        values["domain_guidance"] = _DOMAIN_GUIDANCE
    classes = len(settings.section(UsageOptions).classes)
    if spec.is_pipeline:
        values["num_samples"] = max(PREVIEW_PROMPTS, len(spec.conditioning.previews().prompt or ()))
    elif classes >= _FEWEST_CLASSES_FOR_FULL_ROWS:
        values["num_samples"] = _SAMPLES_PER_CLASS * min(classes, _MOST_CLASSES_SHOWN)
    return values


def _diffused(settings: Layer) -> ImageOptions:
    return ModelSpec(settings).diffused


def _halvings(side: float, limit: float) -> int:
    """Return how many halvings bring a side down to `limit`."""
    return next(halvings for halvings in count() if side / 2**halvings <= limit)


def _in_units(width: float) -> int:
    return _WIDTH_UNIT * math.ceil(width / _WIDTH_UNIT)
