"""Settings of the objective: what the network learns to output, and at which noise levels."""

from dataclasses import dataclass, fields
from typing import Annotated, ClassVar, Literal, get_args

from pydantic import Field, NonNegativeFloat, PositiveFloat

from ddpm_trainer.config.flat import FlatSettings, flatten
from ddpm_trainer.config.section import FIXED, Follows, Section, flag
from ddpm_trainer.errors import TrainerError

Prediction = Literal["noise", "clean", "v"]

FOLLOWS_OBJECTIVE = Follows("objective")

_UNSHIFTED_SIDE = 64


class ObjectiveOptions(Section):
    """What the network learns"""

    objective: Annotated[Literal["flow", "ddpm", "edm"], FIXED] = "flow"
    """Flow matching, DDPM or EDM."""
    prediction: Annotated[Prediction, FIXED, FOLLOWS_OBJECTIVE] = "v"
    """ddpm: what the network outputs."""
    noise_schedule: Annotated[Literal["linear", "cosine", "sigmoid"], FIXED, FOLLOWS_OBJECTIVE] = "cosine"
    """ddpm: how noise grows over the timesteps."""
    timesteps: Annotated[int, Field(ge=2, le=100_000), FIXED, FOLLOWS_OBJECTIVE] = 1000
    """ddpm: the number of noise levels."""
    zero_terminal_snr: Annotated[bool, FIXED, FOLLOWS_OBJECTIVE] = False
    """ddpm: make the last timestep pure noise."""
    min_snr: Annotated[NonNegativeFloat, FIXED, FOLLOWS_OBJECTIVE] = 0.0
    """ddpm: cap the loss weight at this signal-to-noise ratio; 5 is usual, and 0 is off."""
    noise_shift: Annotated[PositiveFloat | None, FIXED, FOLLOWS_OBJECTIVE] = None
    """flow: multiply noise against signal by this. Default: image side / 64, at least 1; more with --perceptual."""
    clamp_loss: Annotated[bool, FIXED, FOLLOWS_OBJECTIVE] = False
    """flow: clamp the estimate of the clean image to the pixels' range in the loss too. Default: on for unet."""
    huber_delta: Annotated[NonNegativeFloat, FIXED, FOLLOWS_OBJECTIVE] = 0.0
    """flow: at low noise, errors above this count linearly; 0 is never. Default: to suit the length."""
    data_deviation: Annotated[PositiveFloat, FIXED, FOLLOWS_OBJECTIVE] = 0.5
    """edm: the standard deviation of pixels in -1..1."""


@dataclass(frozen=True)
class FlowSpec:
    """Flow matching."""

    name: ClassVar = "flow"

    noise_shift: float
    clamp_loss: bool
    huber_delta: float


@dataclass(frozen=True)
class DdpmSpec:
    """DDPM, on one of our noise schedules."""

    name: ClassVar = "ddpm"

    prediction: Prediction
    noise_schedule: str
    timesteps: int
    zero_terminal_snr: bool
    min_snr: float


@dataclass(frozen=True)
class PretrainedDdpmSpec:
    """DDPM, on the noise schedule that came with a diffusers pipeline."""

    name: ClassVar = "ddpm"

    prediction: Prediction
    timesteps: int
    min_snr: float


@dataclass(frozen=True)
class EdmSpec:
    """EDM."""

    name: ClassVar = "edm"

    data_deviation: float


BuiltinObjectiveSpec = FlowSpec | DdpmSpec | EdmSpec
ObjectiveSpec = BuiltinObjectiveSpec | PretrainedDdpmSpec


def resolve_objective(options: ObjectiveOptions, image_side: float) -> BuiltinObjectiveSpec:
    """Return the objective of one of our own networks. Refuse what it would ignore, or could not learn."""
    _refuse_options_of_other_objectives(options)
    match options.objective:
        case "flow":
            noise_shift = options.noise_shift or usual_noise_shift(image_side)
            return FlowSpec(noise_shift, options.clamp_loss, options.huber_delta)
        case "ddpm":
            return _resolve_ddpm(options)
        case "edm":
            return EdmSpec(options.data_deviation)


def usual_noise_shift(image_side: float) -> float:
    """Return the shift that gives a large image the noise of a small one, at a glance.

    Averaging s x s pixels divides the noise by s (Hoogeboom et al., 2023, arXiv 2301.11093, section 3.1).
    """
    return max(1.0, image_side / _UNSHIFTED_SIDE)


def _refuse_options_of_other_objectives(options: ObjectiveOptions) -> None:
    owners = {field.name: spec.name for spec in get_args(BuiltinObjectiveSpec) for field in fields(spec)}
    if stray := [key for key in options.given_keys() if owners.get(key, options.objective) != options.objective]:
        raise TrainerError(f"{flag(stray[0])} belongs to --objective {owners[stray[0]]}, not {options.objective}.")


def _resolve_ddpm(options: ObjectiveOptions) -> DdpmSpec:
    if options.zero_terminal_snr and options.prediction == "noise":
        raise TrainerError(
            "With --zero-terminal-snr, the noise says nothing of the image at the last timestep. "
            "Use --prediction v or clean."
        )
    if options.zero_terminal_snr and options.min_snr:
        raise TrainerError("--min-snr gives no weight to the timestep that --zero-terminal-snr adds. Choose one.")
    return DdpmSpec(
        options.prediction, options.noise_schedule, options.timesteps, options.zero_terminal_snr, options.min_snr
    )


def clamps_loss(spec: ObjectiveSpec) -> bool:
    """Return whether the loss forgives an estimate that overshoots the pixels' range."""
    return isinstance(spec, FlowSpec) and spec.clamp_loss


def objective_to_flat(spec: ObjectiveSpec) -> FlatSettings:
    return {"objective": spec.name} | flatten(spec)
