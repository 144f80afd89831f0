"""Settings of sampling: the sampler, its steps and guidance."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from ddpm_trainer.config.conditioning import ConditioningSpec
from ddpm_trainer.config.networks import MixtureSpec
from ddpm_trainer.config.objectives import (
    FOLLOWS_OBJECTIVE,
    DdpmSpec,
    FlowSpec,
    ObjectiveSpec,
    PretrainedDdpmSpec,
    clamps_loss,
)
from ddpm_trainer.config.section import Follows, Section, split_commas
from ddpm_trainer.errors import TrainerError

SamplerName = Literal["adams-bashforth", "ancestral", "ddim", "euler", "heun", "dpmpp-2m", "dpmpp-2m-sde"]

_DEFAULT_SAMPLERS: dict[str, SamplerName] = {"flow": "adams-bashforth", "ddpm": "ddim", "edm": "dpmpp-2m"}

_SECOND_ORDER_STEPS = 20
_FIRST_ORDER_STEPS = 50
_ANCESTRAL_STEPS = 100
_STEPS_AFTER_THE_MIXTURE = 5


def _check_interval(interval: tuple[float, float]) -> tuple[float, float]:
    if not 0 <= interval[0] <= interval[1] <= 1:
        raise ValueError("write LOW,HIGH with 0 <= LOW <= HIGH <= 1")
    return interval


Interval = Annotated[tuple[float, float], BeforeValidator(split_commas), AfterValidator(_check_interval)]


class SamplingOptions(Section):
    """How images are drawn"""

    sampler: Annotated[SamplerName | None, FOLLOWS_OBJECTIVE] = None
    """Default: adams-bashforth for flow, ddim for ddpm, dpmpp-2m for edm; stochastic ddim with --perceptual."""
    sample_steps: Annotated[PositiveInt | None, Follows("sampler"), Follows("mixture_steps")] = None
    """Default: 5 with --mixture-steps. Else 20, but 50 for ddim and euler, and 100 or every timestep for ancestral."""
    mixture_steps: Annotated[NonNegativeInt, FOLLOWS_OBJECTIVE, Follows("mixture_clusters")] = 0
    """flow: let the mixture take this many cheap steps first, and spread --sample-steps evenly over the rest.
    Default: 15 with --perceptual, else 0."""
    eta: Annotated[float, Field(ge=0, le=1), Follows("sampler")] = 0.0
    """ddim: fresh noise per step, from 0 (none) to 1 (ancestral)."""
    final_noise: Annotated[float, Field(ge=0, lt=1), FOLLOWS_OBJECTIVE] = 0.0
    """flow: the least noise from which the last step starts. More is smoother. Default: to suit the length."""
    clip_sample: Annotated[bool | None, FOLLOWS_OBJECTIVE] = None
    """Keep each step's estimate of the clean image in range. Default: on for ddpm and with --clamp-loss."""
    guidance: NonNegativeFloat = 1.0
    """Classifier-free guidance: 1 is none, and more follows the class or prompt harder."""
    guidance_interval: Interval = (0.0, 1.0)
    """LOW,HIGH: use guidance and autoguidance only where noise / (signal + noise) lies in this range."""

    def for_inpainting(self, usual: "SamplingSpec") -> "SamplingOptions":
        """Return these options with a stochastic sampler, unless they name one. `usual` is how the model samples.

        Fresh noise at each step lets the painted part come to agree with the rest.
        """
        if self.sampler:
            return self
        steps = usual.sample_steps if usual.mixture_steps else _ANCESTRAL_STEPS
        return self.model_copy(update={"sampler": "ancestral", "sample_steps": self.sample_steps or steps})


@dataclass(frozen=True)
class SamplingSpec:
    """How to get from noise to an image. `SamplingOptions` describes the fields."""

    sampler: SamplerName
    sample_steps: int
    mixture_steps: int
    eta: float
    final_noise: float
    clip_sample: bool
    guidance: float
    guidance_interval: tuple[float, float]


def resolve_sampling(
    options: SamplingOptions, objective: ObjectiveSpec, mixture: MixtureSpec | None, conditioning: ConditioningSpec
) -> SamplingSpec:
    """Return how to sample from a model of those parts. Refuse what would be ignored."""
    sampler = options.sampler or _DEFAULT_SAMPLERS[objective.name]
    if options.final_noise and not isinstance(objective, FlowSpec):
        raise TrainerError(f"--final-noise belongs to --objective flow, not {objective.name}.")
    if options.mixture_steps and not (mixture and isinstance(objective, FlowSpec)):
        raise TrainerError("--mixture-steps needs a model with a mixture and --objective flow.")
    if options.eta and sampler != "ddim":
        raise TrainerError(f"--eta belongs to --sampler ddim, not {sampler}.")
    if options.guidance != 1 and not conditioning.can_be_guided:
        raise TrainerError("--guidance needs a conditional model, trained with some --condition-dropout.")
    clips_by_default = objective.name == "ddpm" or clamps_loss(objective)
    default_steps = _STEPS_AFTER_THE_MIXTURE if options.mixture_steps else _default_steps(sampler, objective)
    return SamplingSpec(
        sampler=sampler,
        sample_steps=options.sample_steps or default_steps,
        mixture_steps=options.mixture_steps,
        eta=options.eta,
        final_noise=options.final_noise,
        clip_sample=clips_by_default if options.clip_sample is None else options.clip_sample,
        guidance=options.guidance,
        guidance_interval=options.guidance_interval,
    )


def _default_steps(sampler: SamplerName, objective: ObjectiveSpec) -> int:
    if sampler == "ancestral":
        return objective.timesteps if isinstance(objective, DdpmSpec | PretrainedDdpmSpec) else _ANCESTRAL_STEPS
    return _FIRST_ORDER_STEPS if sampler in ("ddim", "euler") else _SECOND_ORDER_STEPS
