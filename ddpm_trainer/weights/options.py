"""The flags with which several commands choose among a run's weights."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from ddpm_trainer.config.section import OneOf, PathText, Section

_WEIGHTS = OneOf("weights")


class WeightFlags(Section):
    """Which weights"""

    weights: Annotated[Literal["ema", "live"], _WEIGHTS] = "ema"
    """The moving average, or the weights of the last step."""
    ema_length: Annotated[Annotated[float, Field(ge=0.001, le=0.28)] | None, _WEIGHTS] = None
    """Mix an average of this relative length from the run's checkpoints. The tracked one has 0.05."""


class GuideFlags(Section):
    """Autoguidance"""

    autoguidance: NonNegativeFloat | None = None
    """Steer away from a worse model by this weight, at twice the work. 1 is none. Default: 1, and 2 with --guide."""
    guide: PathText | None = None
    """That model, or the number of a milestone. Default: the run's milestone at about a fifth of its length."""

    @property
    def weight(self) -> float:
        return self.autoguidance if self.autoguidance is not None else 2.0 if self.guide else 1.0
