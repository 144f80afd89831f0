"""Settings of the update: the optimizer, gradient clipping and the EMA."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveInt

from ddpm_trainer.config.flat import FlatSettings, plain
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

    optimizer: Annotated[OptimizerName | None, FIXED] = None
    """Default: muon, and adamw for a fine-tune or a module of your own."""
    own_optimizer: Annotated[str | None, Field(title="the optimizer"), FIXED, DERIVED] = None
    own_scheduler: Annotated[str | None, Field(title="the scheduler"), FIXED, DERIVED] = None
    betas: Annotated[Betas | None, FIXED, FOLLOWS_OPTIMIZER] = None
    """Decay of the first and second moments, as B1,B2. Default: to suit the optimizer."""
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
        """Whether an optimizer is named that finds its own step size, which is one for all parameter groups."""
        return self.optimizer is not None and _USUAL[self.optimizer].lr is None


@dataclass(frozen=True)
class OptimizerSpec:
    """An optimizer that the trainer builds."""

    name: OptimizerName
    betas: tuple[float, float] | None
    """None for Adan, which keeps its own three."""
    weight_decay: float

    @property
    def is_adaptive(self) -> bool:
        """Whether it finds its own step size, which the learning rate only multiplies."""
        return _USUAL[self.name].lr is None

    def default_rate(self, scale: float) -> float:
        """Return its usual learning rate, for a model that wants `scale` times the usual."""
        usual = _USUAL[self.name].lr
        return 1.0 if usual is None else usual * scale

    def to_flat(self) -> FlatSettings:
        return plain(optimizer=self.name, betas=self.betas, weight_decay=self.weight_decay)


@dataclass(frozen=True)
class UserOptimizerSpec:
    """An optimizer that a library user has built, and perhaps a scheduler for it."""

    name: str
    scheduler_name: str | None
    initial_rates: Mapping[str, float]
    """The learning rate that each parameter group was built with."""

    is_adaptive = False

    def default_rate(self, scale: float) -> float:
        """Return the first group's learning rate. A peak must be above zero, so 1 stands in for a rate of 0."""
        return next(iter(self.initial_rates.values())) or 1.0

    def to_flat(self) -> FlatSettings:
        unused_decay = UpdateOptions().weight_decay
        return plain(own_optimizer=self.name, own_scheduler=self.scheduler_name, weight_decay=unused_decay)


@dataclass(frozen=True)
class EmaSpec:
    """The exponential moving average of the weights."""

    max_decay: float
    power: float


@dataclass(frozen=True)
class UpdateSpec:
    """How a gradient becomes new weights."""

    optimizer: OptimizerSpec | UserOptimizerSpec
    max_grad_norm: float
    """0 is no limit."""
    ema: EmaSpec
    max_skips: int
    max_loss_rise: float
    """0 accepts any finite loss."""

    def to_flat(self) -> FlatSettings:
        return self.optimizer.to_flat() | plain(
            clip_grad=self.max_grad_norm,
            ema_decay=self.ema.max_decay,
            ema_power=self.ema.power,
            max_skips=self.max_skips,
            max_loss_rise=self.max_loss_rise,
        )


def resolve_update(options: UpdateOptions, default: OptimizerName, of_user: UserOptimizerSpec | None) -> UpdateSpec:
    """Return the update, with a user's own optimizer if there is one."""
    return update_with(of_user or _resolve_optimizer(options, options.optimizer or default), options)


def update_with(optimizer: OptimizerSpec | UserOptimizerSpec, options: UpdateOptions) -> UpdateSpec:
    """Return the update of an optimizer that has been resolved already."""
    return UpdateSpec(
        optimizer=optimizer,
        max_grad_norm=options.clip_grad,
        ema=resolve_ema(options),
        max_skips=options.max_skips,
        max_loss_rise=options.max_loss_rise,
    )


def resolve_ema(options: UpdateOptions) -> EmaSpec:
    return EmaSpec(options.ema_decay, options.ema_power)


def _resolve_optimizer(options: UpdateOptions, name: OptimizerName) -> OptimizerSpec:
    if name == "dadapt-adan" and options.betas:
        raise TrainerError("--betas sets two moments, and dadapt-adan has three. Leave it out.")
    return OptimizerSpec(name, options.betas or _USUAL[name].betas, options.weight_decay)
