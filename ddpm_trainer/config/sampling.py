"""Settings of sampling: the sampler, its steps and guidance."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat

from ddpm_trainer.config.data import IN_PIXELS
from ddpm_trainer.config.networks import WITH_MIXTURE
from ddpm_trainer.config.objectives import FLOW, ObjectiveOptions
from ddpm_trainer.config.section import AUTO, MOST_SAMPLER_STEPS, Follows, Needs, Section, split_commas

SamplerName = Literal["adams-bashforth", "ancestral", "ddim", "euler", "heun", "dpmpp-2m", "dpmpp-2m-sde"]

_DEFAULT_SAMPLERS: dict[str, SamplerName] = {"flow": "adams-bashforth", "ddpm": "ddim", "edm": "dpmpp-2m"}

_SECOND_ORDER_STEPS = 20
_FIRST_ORDER_STEPS = 50
_ANCESTRAL_STEPS = 100
_STEPS_AFTER_THE_MIXTURE = 5

_WITH_DDIM, _IN_COLOUR = Needs("sampler", ("ddim",)), Needs("channels", (3,))


def _check_interval(interval: tuple[float, float]) -> tuple[float, float]:
    if not 0 <= interval[0] <= interval[1] <= 1:
        raise ValueError("write LOW,HIGH with 0 <= LOW <= HIGH <= 1")
    return interval


Interval = Annotated[tuple[float, float], BeforeValidator(split_commas), AfterValidator(_check_interval)]


class SamplingOptions(Section):
    """How images are drawn"""

    sampler: Annotated[SamplerName, Follows("objective")] = AUTO
    """Default: the model's own. Unless its recipe names one, adams-bashforth for flow, ddim for ddpm, and dpmpp-2m for
    edm."""
    sample_steps: Annotated[int, Field(gt=0, le=MOST_SAMPLER_STEPS), Follows("sampler"), Follows("mixture_steps")] = (
        AUTO
    )
    """Default: the model's own. Unless its recipe says, 5 with --mixture-steps; else 20, but 50 for ddim and euler, and
    100 or every timestep for ancestral."""
    mixture_steps: Annotated[int, Field(ge=0, le=MOST_SAMPLER_STEPS), FLOW, WITH_MIXTURE] = 0
    """flow: let the mixture take this many cheap steps first, and spread --sample-steps evenly over the rest."""
    eta: Annotated[float, Field(ge=0, le=1), _WITH_DDIM, Follows("sampler")] = 0.0
    """ddim: fresh noise per step, from 0 (none) to 1 (ancestral)."""
    final_noise: Annotated[float, Field(ge=0, lt=1), FLOW] = 0.0
    """flow: the least noise from which the last step starts. More is smoother."""
    restore_colour: Annotated[bool, _WITH_DDIM, WITH_MIXTURE, Needs("mixture_steps"), IN_PIXELS, _IN_COLOUR] = False
    """ddim: put back the variety of colour that few steps lose, as the mixture has measured it. Default: on in the
    photo recipe."""
    clip_sample: Annotated[bool, Follows("objective"), IN_PIXELS] = False
    """Keep each step's estimate of the clean image in range. Default: on for ddpm and with --clamp-loss."""
    guidance: NonNegativeFloat = 1.0
    """Classifier-free guidance: 1 is none, and more follows the class or prompt harder. Default: the model's own, which
    for a new run is the recipe's."""
    internal_guidance: Annotated[NonNegativeFloat, Needs("early_head", reason="needs a model with --early-head")] = 1.0
    """Steer away from the output of --early-head, at no further cost: 1 is none, and 1.5 is usual."""
    domain_guidance: Annotated[NonNegativeFloat, Needs("lora_rank", reason="needs a model with a LoRA")] = 1.0
    """Steer a LoRA away from its base, at twice the work; 1 is none. Default: 1.5 on an unconditional diffusers model,
    and else 1."""
    noise_by_class: Annotated[bool, Needs("class_conditional")] = True
    """Give each class noise of its own. With --no-noise-by-class, one seed draws a like picture for any --class."""
    palette: Annotated[int, Field(ge=0, le=256), IN_PIXELS] = 0
    """For pixel art: the most colours in each sample, which also gets flat areas and hard transparency. 0 is off."""
    guidance_interval: Interval = (0.0, 1.0)
    """LOW,HIGH: use any kind of guidance only where noise / (signal + noise) lies in this range."""

    def for_inpainting(self, usual: "SamplingOptions") -> "SamplingOptions":
        """Return these options with a stochastic sampler, unless they name one. `usual` is how the model samples.

        Fresh noise at each step lets the painted part come to agree with the rest.
        """
        if self.sampler or (usual.mixture_steps and usual.eta == 1):  # which is ancestral already
            return self
        steps = usual.sample_steps if usual.mixture_steps else _ANCESTRAL_STEPS
        return self.but(sampler="ancestral", sample_steps=self.sample_steps or steps)


def usual_sampling(options: SamplingOptions, objective: ObjectiveOptions) -> SamplingOptions:
    """Return the sampler, the steps and the clipping that suit an objective, for whatever the options leave open."""
    sampler = options.sampler or _DEFAULT_SAMPLERS[objective.objective]
    is_ddpm = objective.objective == "ddpm"
    if options.mixture_steps:
        steps = _STEPS_AFTER_THE_MIXTURE
    elif sampler == "ancestral":
        steps = objective.timesteps if is_ddpm else _ANCESTRAL_STEPS
    else:
        steps = _FIRST_ORDER_STEPS if sampler in ("ddim", "euler") else _SECOND_ORDER_STEPS
    return SamplingOptions(sampler=sampler, sample_steps=steps, clip_sample=is_ddpm or objective.clamp_loss)
