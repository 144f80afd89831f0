from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ddpm_trainer.config.section import FIXED, Follows, Section, flag, split_commas
from ddpm_trainer.errors import TrainerError

_OBJECTIVE = Follows("objective")


class ObjectiveSettings(Section):
    """What the network learns"""

    objective: Annotated[Literal["flow", "ddpm", "edm"], FIXED] = "flow"
    """Flow matching, DDPM or EDM."""
    prediction: Annotated[Literal["noise", "clean", "v"] | None, FIXED, _OBJECTIVE] = None
    """ddpm: what the network outputs. Default: v."""
    noise_schedule: Annotated[Literal["linear", "cosine", "sigmoid"] | None, FIXED, _OBJECTIVE] = None
    """ddpm: how noise grows over the timesteps. Default: cosine."""
    timesteps: Annotated[int | None, Field(ge=2, le=100_000), FIXED, _OBJECTIVE] = None
    """ddpm: the number of noise levels. Default: 1000."""
    zero_terminal_snr: Annotated[bool | None, FIXED, _OBJECTIVE] = None
    """ddpm: make the last timestep pure noise."""
    min_snr: Annotated[NonNegativeFloat | None, FIXED, _OBJECTIVE] = None
    """ddpm: cap the loss weight at this signal-to-noise ratio; 5 is usual. Default: 0, off."""
    noise_shift: Annotated[PositiveFloat | None, FIXED, _OBJECTIVE] = None
    """flow: multiply noise against signal by this. Default: image side / 64, and at least 1."""
    clamp_loss: Annotated[bool | None, FIXED, _OBJECTIVE] = None
    """flow: clamp the estimate of the clean image to the pixels' range in the loss too. Default: on for unet."""
    huber_delta: Annotated[NonNegativeFloat | None, FIXED, _OBJECTIVE] = None
    """flow: at low noise, errors above this count linearly; 0 is never. Default: to suit the length."""
    data_deviation: Annotated[PositiveFloat | None, FIXED, _OBJECTIVE] = None
    """edm: the standard deviation of pixels in -1..1. Default: 0.5."""
    condition_dropout: Annotated[float, Field(ge=0, lt=1), FIXED] = 0.1
    """The share of labels or captions hidden in training, which makes guidance possible."""

    def completed(self, image_side: float) -> "ObjectiveSettings":
        """Fill in the objective's own defaults, and refuse what it would ignore or cannot learn."""
        by_objective: dict[str, dict[str, Any]] = {
            "ddpm": {
                "prediction": "v",
                "noise_schedule": "cosine",
                "timesteps": 1000,
                "zero_terminal_snr": False,
                "min_snr": 0.0,
            },
            # Averaging s x s pixels divides the noise by s (Hoogeboom et al., 2023, arXiv 2301.11093, section 3.1).
            "flow": {"noise_shift": max(1.0, image_side / 64), "clamp_loss": False, "huber_delta": 0.0},
            "edm": {"data_deviation": 0.5},
        }
        given = self.stored()
        for owner, defaults in by_objective.items():
            for key in defaults.keys() & given.keys() if owner != self.objective else ():
                raise TrainerError(f"{flag(key)} belongs to --objective {owner}, not {self.objective}.")
        result = ObjectiveSettings(**by_objective[self.objective] | given)
        if result.zero_terminal_snr and result.prediction == "noise":
            raise TrainerError(
                "With --zero-terminal-snr, the noise says nothing of the image at the last timestep. "
                "Use --prediction v or clean."
            )
        if result.zero_terminal_snr and result.min_snr:
            raise TrainerError("--min-snr gives no weight to the timestep that --zero-terminal-snr adds. Choose one.")
        return result


def _check_interval(interval: tuple[float, float]) -> tuple[float, float]:
    if not 0 <= interval[0] <= interval[1] <= 1:
        raise ValueError("write LOW,HIGH with 0 <= LOW <= HIGH <= 1")
    return interval


Interval = Annotated[
    tuple[float, float],
    BeforeValidator(split_commas),
    AfterValidator(_check_interval),
]
SamplerName = Literal["adams-bashforth", "ancestral", "ddim", "euler", "heun", "dpmpp-2m", "dpmpp-2m-sde"]


class SamplingSettings(Section):
    """How images are drawn"""

    sampler: Annotated[SamplerName | None, _OBJECTIVE] = None
    """Default: adams-bashforth for flow, ddim for ddpm, dpmpp-2m for edm."""
    sample_steps: Annotated[PositiveInt | None, Follows("sampler")] = None
    """Default: 20, but 50 for ddim and euler, and 100 or every timestep for ancestral."""
    eta: Annotated[float, Field(ge=0, le=1), Follows("sampler")] = 0.0
    """ddim: fresh noise per step, from 0 (none) to 1 (ancestral)."""
    final_noise: Annotated[float, Field(ge=0, lt=1), _OBJECTIVE] = 0.0
    """flow: the least noise from which the last step starts. More is smoother. Default: to suit the length."""
    clip_sample: Annotated[bool | None, _OBJECTIVE] = None
    """Keep each step's estimate of the clean image in range. Default: on for ddpm and with --clamp-loss."""
    guidance: NonNegativeFloat = 1.0
    """Classifier-free guidance: 1 is none, and more follows the class or prompt harder."""
    guidance_interval: Interval = (0.0, 1.0)
    """LOW,HIGH: use guidance and autoguidance only where noise / (signal + noise) lies in this range."""

    def completed(self, trained: dict[str, Any], steerable: bool) -> "SamplingSettings":
        """Fill in the defaults for a model with the settings `trained`, and refuse what would be ignored."""
        objective, timesteps = trained["objective"], trained.get("timesteps")
        if self.final_noise and objective != "flow":
            raise TrainerError(f"--final-noise belongs to --objective flow, not {objective}.")
        sampler = self.sampler or {"flow": "adams-bashforth", "ddpm": "ddim", "edm": "dpmpp-2m"}[objective]
        if self.eta and sampler != "ddim":
            raise TrainerError(f"--eta belongs to --sampler ddim, not {sampler}.")
        if self.guidance != 1 and not steerable:
            raise TrainerError("--guidance needs a model of classes or text, trained with some --condition-dropout.")
        steps = {"ancestral": timesteps or 100, "ddim": 50, "euler": 50}.get(sampler, 20)
        defaults = {
            "sampler": sampler,
            "sample_steps": steps,
            "clip_sample": trained.get("clamp_loss", objective == "ddpm"),
        }
        return SamplingSettings.model_validate(defaults | self.stored())
