"""Settings of the schedule: the length of a run, its learning rates, and its milestones."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ddpm_trainer.config.section import DERIVED, FIXED, MOST_IMAGES, OneOf, Section, Seed, split_commas
from ddpm_trainer.config.update import FOLLOWS_OPTIMIZER

_LENGTH = OneOf("length")
_WARMUP = OneOf("warm-up")


def _parse_rates(value: Any) -> Any:
    """Read NAME=RATE,NAME=RATE as a table."""
    if not isinstance(value, str):
        return value
    if not all("=" in pair for pair in value.split(",")):
        raise ValueError("write NAME=RATE,NAME=RATE")
    return {name.strip(): rate for name, rate in (pair.split("=", 1) for pair in value.split(","))}


ScheduleName = Literal["constant", "linear", "cosine", "wsd", "inverse-sqrt"]
Epochs = Annotated[float, Field(gt=0, le=10**12)]
GroupRates = Annotated[dict[str, PositiveFloat], BeforeValidator(_parse_rates)]


class PhaseOptions(Section):
    """One cycle of a run. What it leaves out, it takes from the run."""

    steps: PositiveInt | None = None
    epochs: Epochs | None = None
    warmup_steps: NonNegativeInt | None = None
    warmup_epochs: NonNegativeFloat | None = None
    lr_schedule: ScheduleName | None = None
    lr: PositiveFloat | None = None
    group_lr: GroupRates | None = None
    train: Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(split_commas)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_hyphens(cls, table: Any) -> Any:
        return {key.replace("-", "_"): value for key, value in table.items()} if isinstance(table, dict) else table

    @model_validator(mode="after")
    def _one_of_each(self) -> "PhaseOptions":
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("a phase needs either steps or epochs")
        if self.warmup_steps is not None and self.warmup_epochs is not None:
            raise ValueError("a phase takes either warmup_steps or warmup_epochs")
        return self


class ScheduleOptions(Section):
    """Length and learning rate"""

    steps: Annotated[PositiveInt | None, _LENGTH] = None
    """The length in optimizer updates. Default: the recipe's, or else 200 epochs, but 2,000 to 100,000 steps; 1,000
    for the bundled set."""
    epochs: Annotated[Epochs | None, _LENGTH] = None
    """The length in epochs; fractions are allowed."""
    minutes: Annotated[Annotated[float, Field(gt=0, le=10**8)] | None, _LENGTH] = None
    """The length in time, turned into steps once by timing a throwaway model."""
    phases: Annotated[Annotated[list[PhaseOptions], Field(min_length=1)] | None, _LENGTH, DERIVED] = None
    """Cycles, each with its own length, rates and groups. They are written in a config file."""
    calibrated_minutes: Annotated[PositiveFloat | None, DERIVED] = None
    """The --minutes that the stored steps came from."""
    epoch_length: PositiveInt | None = None
    """Steps in an epoch. Default: examples / batch size, rounded up."""
    batch_size: Annotated[Annotated[int, Field(gt=0, le=MOST_IMAGES)] | None, FIXED] = None
    """Examples per step, over all processes and micro-batches."""
    lr: Annotated[PositiveFloat | None, FOLLOWS_OPTIMIZER] = None
    """The peak learning rate. Default: the recipe's, or else by the optimizer and the network's width."""
    group_lr: Annotated[GroupRates | None, FOLLOWS_OPTIMIZER] = None
    """Peak rates of named parameter groups, as NAME=RATE,NAME=RATE."""
    lr_schedule: ScheduleName = "wsd"
    """wsd is warm-up, a stable rate, and linear decay over the second half."""
    warmup_steps: Annotated[NonNegativeInt | None, _WARMUP] = None
    """Default: the recipe's, or else 3% of the run."""
    warmup_epochs: Annotated[Annotated[float, Field(ge=0, le=10**12)] | None, _WARMUP] = None
    """The warm-up in epochs."""
    seed: Annotated[Seed, FIXED] = 0
    """Decides the first weights, the order of the examples and all noise."""


@dataclass(frozen=True)
class PhaseSpec:
    """A stretch of a run with one learning rate curve."""

    steps: int
    warmup_steps: int
    lr_schedule: ScheduleName
    peak_rates: Mapping[str, float]
    """The peak learning rate of each parameter group that trains in this phase. The other groups are frozen."""


@dataclass(frozen=True)
class ScheduleSpec:
    """A run's length, learning rates and milestones, all in steps."""

    phases: tuple[PhaseSpec, ...]
    save_every: int
    stored_options: ScheduleOptions
    """The options that give this schedule on any machine. Phases keep only what they say for themselves, so that a
    later change to the run's own learning rate reaches them."""

    @cached_property
    def phase_ends(self) -> list[int]:
        """The last step of each phase."""
        return list(accumulate(phase.steps for phase in self.phases))

    @property
    def total_steps(self) -> int:
        return self.phase_ends[-1]
