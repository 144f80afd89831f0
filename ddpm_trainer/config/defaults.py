"""The defaults that suit a run's data, its model, its device and its budget. docs/speed.md has what they rest on.

These reach new runs only, since a run stores every value that it resolves.
"""

from bisect import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ddpm_trainer.config.autoencoder import AutoencoderSpec
from ddpm_trainer.config.conditioning import resolve_conditioning
from ddpm_trainer.config.data import DataSpec, ImageSpec
from ddpm_trainer.config.flat import FlatSettings, given_in
from ddpm_trainer.config.image_to_image import gains_by_perceptual_losses, input_defaults, rate_factor
from ddpm_trainer.config.inheritance import must_be_stretched
from ddpm_trainer.config.inputs import InputSpec
from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.lengths import default_steps, steps_in_epoch
from ddpm_trainer.config.model import ModelSpec, resolve_model
from ddpm_trainer.config.network_sizes import SMALLEST_SIDE_FOR_4X4_PATCHES, Budget, resolve_network
from ddpm_trainer.config.networks import NetworkOptions, PipelineSpec, UNetSpec
from ddpm_trainer.config.objectives import ObjectiveOptions
from ddpm_trainer.config.own_network import OwnNetworkSpec
from ddpm_trainer.config.perceptual import PerceptualOptions
from ddpm_trainer.config.photographs import (
    COST_OF_AN_EXAMPLE,
    CPU_BATCH_SIZE,
    are_large_photographs,
    are_photographs,
    has_chosen_a_method,
    leaves_room_for_photograph_defaults,
    leaves_the_mixture_open,
    photograph_defaults,
    would_get_hatching,
)
from ddpm_trainer.config.schedule import PhaseOptions, ScheduleOptions
from ddpm_trainer.config.small_sets import small_set_defaults
from ddpm_trainer.config.text import PREVIEW_PROMPTS, TextOptions
from ddpm_trainer.config.update import OptimizerName
from ddpm_trainer.errors import TrainerError

_BUNDLED_STEPS = 1000  # about two minutes on two cores

# The bounds between the budgets, in either unit.
_BUDGET_MINUTES = (2.5, 9)
_BUDGET_EXAMPLES = (100_000, 400_000)
# A GPU waits for launches, so a narrower network would be no faster, and only a small card gets one.
_GPU_BUDGET_MINUTES = (0, 30)
_GPU_BUDGET_EXAMPLES = (0, 3_000_000)
_GPU_BUDGET_BYTES = (5 * 2**30, 15 * 2**30)  # just under the cards of 6 and 16 GB

# What a minute comes to. It is not timed, since one command must build one network on a fast and on a slow machine.
_CPU_EXAMPLES_PER_MINUTE = {Budget.SHORT: 40_000, Budget.MEDIUM: 28_000, Budget.LONG: 18_000}  # on two cores
_SIDE_OF_THOSE_EXAMPLES = 28
_GPU_EXAMPLES_PER_MINUTE = 100_000
_LARGEST_SIDE_AT_FULL_SPEED = 64  # on a GPU, where smaller images wait for launches

# A barely trained network leaves grain, which these remove. They would cost a well trained one some detail.
_GRAIN_REMEDIES = {
    Budget.SHORT: {"huber_delta": 0.1, "final_noise": 0.1},
    Budget.MEDIUM: {"huber_delta": 0.2, "final_noise": 0.1},
    Budget.LONG: {"huber_delta": 0.3, "final_noise": 0.08},
}

_IMAGES_PER_CLUSTER = 16
_MOST_CLUSTERS = 1024
_FEWEST_IMAGES_FOR_A_MIXTURE = 100  # to train on, which a set of 128 still has after some are held out
_LARGEST_SIDE_FOR_A_MIXTURE = 128  # of larger images, a basis of a bearable size says little

_SMALL_SIDE = 32
_BATCH_SIZE = 64
_SMALL_SET = 1000
_SMALL_SET_BATCH_SIZE = 32
# With small images a GPU waits for Python to launch its kernels, so more of them come almost free.
_GPU_LARGE_SET = 5000
_GPU_BATCH_SIZE = 256
_PIPELINE_BATCH_SIZE = 4

_VALIDATION_BATCH_FOR_TEXT = 2
_VALIDATION_BATCH = 16
_VALIDATION_BATCH_FOR_SMALL_IMAGES = 64

# Factors on an optimizer's usual learning rate. Wider layers sum more inputs, and need smaller steps.
_NARROW_WIDTH = 64
_NARROW_RATE_SCALE = 6
_LARGE_PHOTOGRAPHS_DIVISOR = 2  # on a CPU, where the usual rate makes the loss spike
_FINE_TUNING_DIVISOR = 6
_PIPELINE_RATE_SCALE = 1 / 30

_FEWEST_CLASSES_FOR_FULL_ROWS = 4
_SAMPLES_PER_CLASS = 8
_MOST_CLASSES_SHOWN = 10


@dataclass(frozen=True)
class DataFacts:
    """What reading the data has shown."""

    spec: DataSpec
    examples: int
    distinct_examples: int
    """Near duplicates count as one."""
    independent_examples: int
    """So do the images of one group."""
    text: TextOptions
    """As given, with what a text-to-image run has found in its captions and class images."""
    autoencoder: AutoencoderSpec | None = None

    @property
    def diffused(self) -> ImageSpec:
        """The form of what the network is to denoise: the images, or their latents."""
        return self.autoencoder.latents_of(self.spec.image) if self.autoencoder else self.spec.image

    @property
    def inputs_in_pixels(self) -> InputSpec | None:
        """The inputs of an image-to-image model, unless it works in latents."""
        return None if self.autoencoder else self.spec.inputs

    @property
    def has_large_photographs_in_pixels(self) -> bool:
        """Whether the network is to draw large photographs, neither in latents nor from an input."""
        return are_large_photographs(self.spec.image) and not self.autoencoder and not self.spec.inputs


@dataclass(frozen=True)
class LoopDefaults:
    """The loop's defaults that depend on the model. As they stand here, they suit a library user's own module."""

    optimizer: OptimizerName = "adamw"
    rate_scale: float = 1.0
    """A factor on the optimizer's usual learning rate."""
    batch_size: int | None = None
    """None leaves it to the loader."""
    steps: int | None = None
    """None leaves it to the length of an epoch."""
    num_samples: int = 25
    auxiliaries: Mapping[str, float] = field(default_factory=dict)
    """The parameter groups that only help the rest to train, such as a critic's, each with its learning rate."""


def resolve_model_to_train(
    options: Layers,
    data: DataFacts,
    base: ModelSpec | None,
    *,
    resuming: bool,
    on_cpu: bool,
    perceptual: bool,
    gpu_memory: int | None = None,
) -> ModelSpec:
    """Return a launch's model. Only one that begins from nothing gets the defaults for its data and its budget.

    `perceptual` says whether those include the defaults for photographs.
    """
    settings = _with_what_was_found(options, data)
    if base and base.mixture and not resuming and must_be_stretched(base, data.spec.image.image_size):
        settings = _with_mixture_to_fit_again(settings, options, data, most=base.mixture.clusters)
    if resuming or base:
        return resolve_model(settings, base, on_cpu=on_cpu)
    schedule = options.section(ScheduleOptions)
    budget = _budget(schedule, data, perceptual=perceptual, on_cpu=on_cpu)
    if gpu_memory:
        budget = min(budget, Budget(bisect(_GPU_BUDGET_BYTES, gpu_memory)))
    defaults = _new_model_defaults(settings, data, budget, on_cpu=on_cpu)
    if inputs := data.inputs_in_pixels:
        defaults |= input_defaults(settings, data.spec.image, inputs, perceptual=perceptual)
    elif perceptual:
        defaults |= photograph_defaults(settings, data.spec.image)
    elif on_cpu and data.has_large_photographs_in_pixels and leaves_the_mixture_open(options):
        defaults |= {"mixture_clusters": 0, "mixture_first": False}  # a narrow network has less grain without one
    if not has_chosen_a_method(options) and "own_network" not in settings.flat:
        epochs = planned_examples(schedule, data, perceptual=perceptual, on_cpu=on_cpu) / data.distinct_examples
        defaults |= small_set_defaults(epochs, can_warp=not data.autoencoder and not data.spec.inputs)
    return resolve_model(Layer(defaults | settings.flat), None, budget=budget, on_cpu=on_cpu)


def gets_photograph_defaults(options: Layers, data: DataFacts) -> bool:
    """Return whether a new model is to get the perceptual losses, and the sampler and the batch that go with them."""
    settings = _with_what_was_found(options, data)
    mixture_first = _new_model_defaults(settings, data, Budget.SHORT, on_cpu=True).get("mixture_first", False)
    if inputs := data.inputs_in_pixels:
        suit_the_data = gains_by_perceptual_losses(data.spec.image, inputs)
    else:
        suit_the_data = mixture_first and not data.autoencoder and are_photographs(data.spec.image)
    is_left_open = leaves_room_for_photograph_defaults(options)
    stated = options.section(PerceptualOptions).perceptual
    if stated is None:
        return suit_the_data and is_left_open and (bool(inputs) or not would_get_hatching(data.spec.image))
    if stated and not is_left_open:
        raise TrainerError(
            "--perceptual chooses how the model trains. It does not go with a recipe, a network, an objective or its "
            "options, an adaptive optimizer, --no-mixture-first, or both of --feature-loss and --critic-loss at 0."
        )
    if stated and not suit_the_data:
        raise TrainerError(
            "--perceptual has defaults for colour images of over 40 pixels a side, and not for --vae or colouring. "
            "Except from image to image, it needs a mixture, and so 100 or more images of up to 128 pixels a side."
        )
    return stated


def outgrown_widths(options: Layers, data: DataFacts, model: ModelSpec, *, on_cpu: bool) -> tuple[int, ...] | None:
    """Return the widths of a new run of this length, if a resumed run has the default ones of a shorter length."""
    if not isinstance(model.backbone, UNetSpec) or model.base or not on_cpu:  # a GPU's also depend on its memory
        return None
    budget = _budget(options.section(ScheduleOptions), data, perceptual=model.perceptual is not None, on_cpu=on_cpu)
    widths = [resolve_network(NetworkOptions(), model.diffused, each, on_cpu=on_cpu).widths for each in Budget]
    is_outgrown = model.backbone.widths in widths[:budget] and model.backbone.widths != widths[budget]
    return widths[budget] if is_outgrown else None


def _with_what_was_found(options: Layers, data: DataFacts) -> Layer:
    of_latents = data.autoencoder.to_flat() if data.autoencoder else {}
    return Layer(options.merged.flat | data.spec.to_flat() | given_in(data.text) | of_latents)


def _new_model_defaults(settings: Layer, data: DataFacts, budget: Budget, *, on_cpu: bool) -> FlatSettings:
    if settings.section(NetworkOptions).network != "unet" or "own_network" in settings.flat:
        return {}
    clusters = settings.flat.get("mixture_clusters", _default_clusters(data))
    mixture_first = bool(clusters) and resolve_conditioning(settings, takes_prompts=False).suits_a_mixture
    defaults: FlatSettings = {"mixture_clusters": clusters, "mixture_first": mixture_first}
    if settings.section(ObjectiveOptions).objective == "flow" and not data.autoencoder:
        defaults["clamp_loss"] = True
        if on_cpu:
            defaults |= _GRAIN_REMEDIES[budget]
    return defaults


def _with_mixture_to_fit_again(settings: Layer, options: Layers, data: DataFacts, most: int) -> Layer:
    """Return the settings with no more of a base's clusters than these images can fill, unless the user names them."""
    settings = Layer(settings.flat | {"mixture_screened": True})
    if any("mixture_clusters" in layer.flat for layer in options.given):
        return settings
    clusters = min(most, max(1, data.independent_examples // _IMAGES_PER_CLUSTER))
    return Layer(settings.flat | {"mixture_clusters": clusters})


def _default_clusters(data: DataFacts) -> int:
    if data.spec.inputs:  # which say more about an image than a mixture can
        return 0
    if data.independent_examples < _FEWEST_IMAGES_FOR_A_MIXTURE or data.diffused.side > _LARGEST_SIDE_FOR_A_MIXTURE:
        return 0
    return min(_MOST_CLUSTERS, data.independent_examples // _IMAGES_PER_CLUSTER)


def _budget(schedule: ScheduleOptions, data: DataFacts, *, perceptual: bool, on_cpu: bool) -> Budget:
    """Return the budget from the length as it is asked for, not from a timing: one command must build one network."""
    if schedule.minutes:
        return Budget(bisect(_BUDGET_MINUTES if on_cpu else _GPU_BUDGET_MINUTES, schedule.minutes))
    cost = COST_OF_AN_EXAMPLE if perceptual else 1
    examples = planned_examples(schedule, data, perceptual=perceptual, on_cpu=on_cpu)
    return Budget(bisect(_BUDGET_EXAMPLES if on_cpu else _GPU_BUDGET_EXAMPLES, cost * examples))


def planned_examples(schedule: ScheduleOptions, data: DataFacts, *, perceptual: bool, on_cpu: bool) -> float:
    """Return how many examples a run of the length that is asked for will see. For minutes, that is a rough guess."""
    if schedule.minutes and not on_cpu:
        gpu_cost = max(1, data.diffused.side / _LARGEST_SIDE_AT_FULL_SPEED) ** 2
        return schedule.minutes * _GPU_EXAMPLES_PER_MINUTE / gpu_cost
    if schedule.minutes:
        return _cpu_examples_in(schedule.minutes, data.diffused.side) / (COST_OF_AN_EXAMPLE if perceptual else 1)
    batch_size = schedule.batch_size or _batch_size_for(data, perceptual=perceptual, on_cpu=on_cpu)
    epoch_length = schedule.epoch_length or steps_in_epoch(data.examples, batch_size)
    phases: list[PhaseOptions] | list[ScheduleOptions] = schedule.phases or [schedule]
    asked_steps = sum((phase.steps or 0) + (phase.epochs or 0) * epoch_length for phase in phases)
    return batch_size * (asked_steps or _steps_for(data.spec) or default_steps(epoch_length))


def _cpu_examples_in(minutes: float, side: float) -> float:
    # An example's time grows as its side does while the patches grow too, and after that as its area.
    cost = side / _SIDE_OF_THOSE_EXAMPLES * max(1, side / SMALLEST_SIDE_FOR_4X4_PATCHES)
    return minutes * _CPU_EXAMPLES_PER_MINUTE[Budget(bisect(_BUDGET_MINUTES, minutes))] / cost


def _steps_for(data: DataSpec) -> int | None:
    return _BUNDLED_STEPS if data.location is None else None


def _batch_size_for(data: DataFacts, *, perceptual: bool, on_cpu: bool) -> int:
    if on_cpu and (perceptual or data.inputs_in_pixels or data.has_large_photographs_in_pixels):
        return CPU_BATCH_SIZE
    return default_batch_size(data.examples, data.diffused.side, on_cpu=on_cpu)


def default_batch_size(examples: int, side: float, *, on_cpu: bool) -> int:
    """Return the batch size for one of our own networks."""
    if not on_cpu and side <= _SMALL_SIDE and examples >= _GPU_LARGE_SET:
        return _GPU_BATCH_SIZE
    return _BATCH_SIZE if examples >= _SMALL_SET else _SMALL_SET_BATCH_SIZE


def validation_batch_size(model: ModelSpec) -> int:
    """Return how many held-out images to compute at once."""
    if model.conditioning.text:
        return _VALIDATION_BATCH_FOR_TEXT
    return _VALIDATION_BATCH if model.diffused.side > _SMALL_SIDE else _VALIDATION_BATCH_FOR_SMALL_IMAGES


def loop_defaults(model: ModelSpec, data: DataFacts, *, on_cpu: bool, is_resized: bool = False) -> LoopDefaults:
    """Return the optimizer, the learning rate's scale, the batch size, the length and the grids for this model.

    One that `is_resized` from its base has much to learn, and trains as a new one does.
    """
    if isinstance(model.backbone, PipelineSpec):
        prompts = model.conditioning.previews().prompt or ()
        return LoopDefaults(
            rate_scale=1.0 if model.lora else _PIPELINE_RATE_SCALE,
            batch_size=_PIPELINE_BATCH_SIZE,
            num_samples=max(PREVIEW_PROMPTS, len(prompts)),
        )

    defaults = LoopDefaults(batch_size=_batch_size_for(data, perceptual=model.perceptual is not None, on_cpu=on_cpu))
    if model.perceptual:
        defaults = replace(defaults, auxiliaries=model.perceptual.auxiliary_rates)
    classes = len(model.conditioning.classes)
    if classes >= _FEWEST_CLASSES_FOR_FULL_ROWS:
        defaults = replace(defaults, num_samples=_SAMPLES_PER_CLASS * min(classes, _MOST_CLASSES_SHOWN))
    if isinstance(model.backbone, OwnNetworkSpec):
        return defaults
    rate_scale = _NARROW_RATE_SCALE * _NARROW_WIDTH / max(_NARROW_WIDTH, *model.backbone.widths)
    if inputs := data.inputs_in_pixels:
        rate_scale *= rate_factor(inputs)
    if on_cpu and data.has_large_photographs_in_pixels and not model.perceptual:
        rate_scale /= _LARGE_PHOTOGRAPHS_DIVISOR
    if model.lora:
        return defaults
    if model.base and not is_resized:
        return replace(defaults, rate_scale=rate_scale / _FINE_TUNING_DIVISOR)
    return replace(defaults, optimizer="muon", rate_scale=rate_scale, steps=_steps_for(data.spec))
