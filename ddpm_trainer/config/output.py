"""Settings of what a run saves and logs."""

from dataclasses import dataclass

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from ddpm_trainer.config.section import Section


class OutputOptions(Section):
    """What is saved and logged"""

    save_every: PositiveInt | None = None
    """Steps between milestones. Default: about a fifth of a short run."""
    keep: PositiveInt | None = None
    """Milestones to keep, besides the last from before the run began to copy. Default: all."""
    keep_best: bool = False
    """Spare from --keep the best milestone, by its Frechet distance, or without scores by its held-out loss."""
    save_minutes: NonNegativeFloat = 10.0
    """Minutes between rolling saves to model-last.pt; 0 is never."""
    num_samples: NonNegativeInt | None = None
    """Images in a grid; 0 is no grids, and no check for copies until `export`.
    Default: 25, or to suit the classes or the prompts."""
    sample_every: NonNegativeInt = 0
    """Steps between previews, which add to the milestones' grids; 0 is none."""
    wandb: str | None = None
    """Log to this Weights & Biases project; an empty name turns it off again."""
    tensorboard: bool = False
    """Log to TensorBoard, in the run folder."""


@dataclass(frozen=True)
class OutputSpec:
    """What is saved and logged. `OutputOptions` describes the fields; `save_every` is part of the schedule."""

    keep: int | None
    """None keeps every milestone."""
    keep_best: bool
    save_minutes: float
    num_samples: int
    sample_every: int
    wandb: str | None
    """None or an empty name is no logging there."""
    tensorboard: bool


def resolve_output(options: OutputOptions, default_samples: int) -> OutputSpec:
    return OutputSpec(
        keep=options.keep,
        keep_best=options.keep_best,
        save_minutes=options.save_minutes,
        num_samples=default_samples if options.num_samples is None else options.num_samples,
        sample_every=options.sample_every,
        wandb=options.wandb,
        tensorboard=options.tensorboard,
    )
