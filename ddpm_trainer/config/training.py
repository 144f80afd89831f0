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

from ddpm_trainer.config.section import DERIVED, FIXED, TRANSIENT, Follows, OneOf, PathText, Section, split_commas

_LENGTH, _WARMUP, _OPTIMIZER = OneOf("length"), OneOf("warm-up"), Follows("optimizer")


def _parse_rates(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not all("=" in pair for pair in value.split(",")):
        raise ValueError("write NAME=RATE,NAME=RATE")
    return {name.strip(): rate for name, rate in (pair.split("=", 1) for pair in value.split(","))}


ScheduleName = Literal["constant", "linear", "cosine", "wsd", "inverse-sqrt"]
OptimizerName = Literal["adamw", "muon", "prodigy", "dadapt-adam", "dadapt-adan"]
GroupRates = Annotated[dict[str, PositiveFloat], BeforeValidator(_parse_rates)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class PhaseSettings(Section):
    """One cycle of a run. What it leaves out, it takes from the run."""

    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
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
    def _one_of_each(self) -> "PhaseSettings":
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("a phase needs either steps or epochs")
        if self.warmup_steps is not None and self.warmup_epochs is not None:
            raise ValueError("a phase takes either warmup_steps or warmup_epochs")
        return self


class PlanSettings(Section):
    """Length and learning rate"""

    steps: Annotated[PositiveInt | None, _LENGTH] = None
    """The length in optimizer updates. Default: to suit the data."""
    epochs: Annotated[PositiveFloat | None, _LENGTH] = None
    """The length in epochs; fractions are allowed."""
    minutes: Annotated[PositiveFloat | None, _LENGTH] = None
    """The length in time, turned into steps once by timing a throwaway model."""
    phases: Annotated[Annotated[list[PhaseSettings], Field(min_length=1)] | None, _LENGTH, DERIVED] = None
    """Cycles, each with its own length, rates and groups. They are written in a config file."""
    calibrated_minutes: Annotated[PositiveFloat | None, DERIVED] = None
    """The --minutes that the stored steps came from."""
    epoch_length: PositiveInt | None = None
    """Steps in an epoch. Default: examples / batch size, rounded up."""
    batch_size: Annotated[PositiveInt | None, FIXED] = None
    """Examples per step, over all processes and micro-batches.
    Default: 64; 32 for under 1,000 images; and on a GPU 256 for 5,000 or more of up to 32 x 32."""
    lr: Annotated[PositiveFloat | None, _OPTIMIZER] = None
    """The peak learning rate. Default: to suit the optimizer and the network."""
    group_lr: Annotated[GroupRates | None, _OPTIMIZER] = None
    """Peak rates of named parameter groups, as NAME=RATE,NAME=RATE."""
    lr_schedule: ScheduleName = "wsd"
    """wsd is warm-up, a stable rate, and linear decay over the second half."""
    warmup_steps: Annotated[NonNegativeInt | None, _WARMUP] = None
    """Default: 3% of the run."""
    warmup_epochs: Annotated[NonNegativeFloat | None, _WARMUP] = None
    """The warm-up in epochs."""
    seed: Annotated[Seed, FIXED] = 0
    """Decides the first weights, the order of the examples and all noise."""


class UpdateSettings(Section):
    """The update"""

    optimizer: Annotated[OptimizerName | None, FIXED] = None
    """Default: muon, and adamw with --from or a module of your own."""
    own_optimizer: Annotated[str | None, Field(title="the optimizer"), FIXED, DERIVED] = None
    own_scheduler: Annotated[str | None, Field(title="the scheduler"), FIXED, DERIVED] = None
    betas: Annotated[Annotated[tuple[Beta, Beta], BeforeValidator(split_commas)] | None, FIXED, _OPTIMIZER] = None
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


class OutputSettings(Section):
    """What is saved and logged"""

    save_every: PositiveInt | None = None
    """Steps between milestones. Default: about a fifth of a short run."""
    keep: PositiveInt | None = None
    """Milestones to keep. Default: all."""
    keep_best: bool = False
    """Spare from --keep the milestone with the lowest Frechet distance, or without scores the lowest held-out loss."""
    save_minutes: NonNegativeFloat = 10.0
    """Minutes between rolling saves to model-last.pt; 0 is never."""
    num_samples: NonNegativeInt = 25
    """Images in a grid; 0 is no grids."""
    sample_every: NonNegativeInt = 0
    """Steps between previews, which add to the milestones' grids; 0 is none."""
    wandb: str | None = None
    """Log to this Weights & Biases project; an empty name turns it off again."""
    tensorboard: bool = False
    """Log to TensorBoard, in the run folder."""


def _milestone_or_path(value: Any) -> Any:
    return str(value) if isinstance(value, int) else value


class LaunchSettings(Section):
    """This launch"""

    resume: Annotated[PathText | None, BeforeValidator(_milestone_or_path), TRANSIENT] = None
    """Go on from this milestone number or checkpoint file. Default: the newest in the run folder."""
    stop_at_step: Annotated[PositiveInt | None, TRANSIENT] = None
    """Pause after this step. The schedule is unchanged."""
    stop_after_minutes: Annotated[PositiveFloat | None, TRANSIENT] = None
    """Pause after this long. The schedule is unchanged."""
    accumulate: PositiveInt = 1
    """Micro-batches per process and step: less memory, the same batch."""
    threads: PositiveInt | None = None
    """CPU threads per process. Default: the cores, shared out."""
    mixed_precision: Annotated[Literal["no", "bf16", "fp16"] | None, TRANSIENT] = None
    """Default: the launcher's."""
    compile: bool = False
    """Use torch.compile."""
    deterministic: bool = False
    """Use only kernels that repeat bit for bit. A CPU needs no such switch."""
    timeout: Annotated[PositiveFloat, TRANSIENT] = 1800.0
    """Seconds that a process waits for the others' gradients."""
    dry_run: Annotated[bool, TRANSIENT] = False
    """Print the resolved plan and write nothing."""


SECTIONS: tuple[type[Section], ...] = (PlanSettings, UpdateSettings, OutputSettings, LaunchSettings)
