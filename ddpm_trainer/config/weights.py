"""Settings with which several commands choose among a run's weights."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from ddpm_trainer.config.section import OneOf, PathText, Section

_WEIGHTS = OneOf("weights")
_WEIGHT_WITH_A_NAMED_GUIDE = 2.0

EmaLength = Annotated[float, Field(ge=0.001, le=0.28)]  # a little above that, the profile's power is negative


class WeightOptions(Section):
    """Which weights"""

    best: bool = False
    """Take the run's best milestone, by its Frechet distance or without scores by its held-out loss, in place of
    its last weights that do not copy."""
    weights: Annotated[Literal["ema", "live"], _WEIGHTS] = "ema"
    """The moving average, or the weights of the last step."""
    ema_length: Annotated[EmaLength | None, _WEIGHTS] = None
    """Mix an average of this relative length from the run's checkpoints. The tracked one has 0.05."""
    base: PathText | None = None
    """Your copy of a fine-tune's base model, if it has moved or the model is someone else's export."""
    base_config: PathText | None = None
    """Likewise, the pipeline whose configs describe a base that is a single file."""
    vae: PathText | None = None
    """Likewise, your copy of the autoencoder that the model was trained with."""

    @property
    def is_tracked_ema(self) -> bool:
        """Whether these are the weights that training validates and samples."""
        return self.weights == "ema" and not self.ema_length

    @property
    def are_chosen(self) -> bool:
        """Whether the weights were chosen, and not left to the default."""
        return bool(set(self.given_keys()) - {"base", "base_config", "vae"})


class GuideOptions(Section):
    """Autoguidance"""

    autoguidance: NonNegativeFloat | None = None
    """Steer away from a worse model by this weight, at twice the work. 1 is none. Default: 1, and 2 with --guide."""
    guide: PathText | None = None
    """That model, or the number of a milestone. Default: the run's milestone at about a fifth of its length."""

    @property
    def weight(self) -> float:
        """The weight of autoguidance, where 1 is none."""
        if self.autoguidance is not None:
            return self.autoguidance
        return _WEIGHT_WITH_A_NAMED_GUIDE if self.guide else 1.0
