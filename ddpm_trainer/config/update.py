"""Settings of the update: the optimizer, gradient clipping and the EMA."""

from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveInt

from ddpm_trainer.config.section import DERIVED, FIXED, Follows, Section, split_commas
from ddpm_trainer.errors import TrainerError

OptimizerName = Literal["adamw", "muon", "prodigy", "dadapt-adam", "dadapt-adan"]
Beta = Annotated[float, Field(ge=0, lt=1)]
Betas = Annotated[tuple[Beta, Beta], BeforeValidator(split_commas)]

FOLLOWS_OPTIMIZER = Follows("optimizer")


class _Usual(NamedTuple):
    """An optimizer's usual settings."""

    lr: float | None
    """None if it finds its own step size."""
    betas: tuple[float, float] | None


_USUAL: dict[OptimizerName, _Usual] = {
    "adamw": _Usual(lr=3e-4, betas=(0.9, 0.99)),
    "muon": _Usual(lr=2e-3, betas=(0.9, 0.99)),
    "prodigy": _Usual(lr=None, betas=(0.9, 0.999)),
    "dadapt-adam": _Usual(lr=None, betas=(0.9, 0.999)),
    "dadapt-adan": _Usual(lr=None, betas=None),
}


def _check_rise(factor: float) -> float:
    if factor and factor <= 1:
        raise ValueError("it should be a factor above 1, or 0")
    return factor


class UpdateOptions(Section):
    """The update"""

    optimizer: Annotated[OptimizerName, FIXED] = "adamw"
    """Muon, AdamW, or one of three that find their own step size."""
    own_optimizer: Annotated[str | None, Field(title="the optimizer"), FIXED, DERIVED] = None
    own_scheduler: Annotated[str | None, Field(title="the scheduler"), FIXED, DERIVED] = None
    betas: Annotated[Betas | None, FIXED, FOLLOWS_OPTIMIZER] = None
    """Decay of the first and second moments, as B1,B2. Default: the recipe's, or else to suit the optimizer."""
    weight_decay: Annotated[NonNegativeFloat, FIXED] = 0.0
    """Decoupled weight decay."""
    clip_grad: NonNegativeFloat = 1.0
    """The largest gradient norm; 0 is no limit."""
    ema_decay: Annotated[float, Field(ge=0, lt=1)] = 0.9999
    """The ceiling on the moving average's decay."""
    ema_power: NonNegativeFloat = 17.0
    """Below that ceiling, the weights of update t count in proportion to t to this power."""
    max_skips: PositiveInt = 10
    """Stop after this many updates in a row that are not finite."""
    max_loss_rise: Annotated[float, AfterValidator(_check_rise)] = 1000.0
    """Stop as diverged when the loss stays above this many times its usual size; 0 accepts any finite loss."""

    @property
    def is_adaptive(self) -> bool:
        """Whether the optimizer finds its own step size, which is one for all groups. The rate only multiplies it."""
        return not self.own_optimizer and _USUAL[self.optimizer].lr is None

    def usual_rate(self, scale: float = 1.0) -> float:
        """Return the optimizer's learning rate for a model that wants `scale` times the usual."""
        usual = None if self.own_optimizer else _USUAL[self.optimizer].lr
        return 1.0 if usual is None else usual * scale

    def with_usual_betas(self) -> "UpdateOptions":
        if self.optimizer == "dadapt-adan" and self.betas:
            raise TrainerError("--betas sets two moments, and dadapt-adan has three. Leave it out.")
        return self.but(betas=self.betas or _USUAL[self.optimizer].betas)
