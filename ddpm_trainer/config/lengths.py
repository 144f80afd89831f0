"""Turning lengths in epochs or minutes, from any layer, into a schedule in steps."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from ddpm_trainer.config.launch import OutputOptions
from ddpm_trainer.config.layers import STORED, Layers
from ddpm_trainer.config.schedule import PhaseOptions, PhaseSpec, ScheduleOptions, ScheduleSpec
from ddpm_trainer.errors import TrainerError, did_you_mean

_LENGTHS = ("steps", "epochs", "minutes", "phases")
_WARMUPS = ("warmup_steps", "warmup_epochs")

_DEFAULT_EPOCHS = 200
_FEWEST_DEFAULT_STEPS = 2_000  # enough to learn from few pictures
_MOST_DEFAULT_STEPS = 100_000  # not days of them for many

_WARMUP_PERCENT = 3
_SHRUNK_WARMUP_DIVISOR = 10

_MILESTONES_IN_A_SHORT_RUN = 5
_MOST_MILESTONES = 50
_SHORTEST_SAVE_INTERVAL = 100
_LONG_SAVE_INTERVAL = 5_000

_SHARE_FOR_STEPS = 0.96  # of --minutes. The rest is for what the timing leaves out: reading, logging and milestones.


@dataclass(frozen=True)
class ScheduleFacts:
    """What a schedule depends on besides its options."""

    batch_size: int | None
    """None if a user's loader does not tell."""
    epoch_length: int | None
    """None for endless data."""
    group_names: Sequence[str]
    default_rate: float
    auxiliaries: Mapping[str, float]
    """Groups that train in every phase, each at a learning rate of its own."""
    seconds_per_step: Callable[[], float]
    """Called only if the length is in minutes, since it takes seconds."""


def steps_in_epoch(examples: int, batch_size: int) -> int:
    return math.ceil(Fraction(examples, batch_size))


def epochs_to_steps(epochs: float, epoch_length: int) -> int:
    return math.ceil(Fraction(str(epochs)) * epoch_length)  # in floats, 1.1 * 50 is a little over 55


def default_steps(epoch_length: int) -> int:
    return min(max(_DEFAULT_EPOCHS * epoch_length, _FEWEST_DEFAULT_STEPS), _MOST_DEFAULT_STEPS)


def default_save_every(steps: int) -> int:
    """Return an interval that gives five milestones in a short run, more in a long one, and never over 50."""
    usual = min(math.ceil(steps / _MILESTONES_IN_A_SHORT_RUN), _LONG_SAVE_INTERVAL)
    return min(steps, max(_SHORTEST_SAVE_INTERVAL, usual, math.ceil(steps / _MOST_MILESTONES)))


def has_length(options: Layers) -> bool:
    """Return whether any layer says how long the run is."""
    return bool(options.merged.flat.keys() & _LENGTHS)


def resolve_schedule(options: Layers, facts: ScheduleFacts) -> ScheduleSpec:
    """Return the schedule. A run without `phases` is one phase."""
    run = options.section(ScheduleOptions)
    run = run.but(batch_size=facts.batch_size, lr=run.lr or facts.default_rate)
    stored = options.stored.section(ScheduleOptions)
    stored_phases: Sequence[PhaseOptions | ScheduleOptions] = stored.phases or [stored]
    epoch_length = run.epoch_length or facts.epoch_length

    phases = []
    for index, phase in enumerate(run.phases or [PhaseOptions(steps=_total_steps(run, stored, facts, epoch_length))]):
        steps = _in_steps(phase.steps, phase.epochs, epoch_length) or 1
        warmup = _in_steps(phase.warmup_steps, phase.warmup_epochs, epoch_length)
        if warmup is None:
            of_run = _in_steps(run.warmup_steps, run.warmup_epochs, epoch_length)
            earlier = stored_phases[index] if index < len(stored_phases) else ScheduleOptions()
            warmup = _warmup_from_run(options, of_run, earlier, steps)
        if _warmup_depends_on_a_default_batch(options, run, phase):
            warmup = min(warmup, steps)
        if warmup > steps:
            raise TrainerError(f"The warm-up of {warmup} steps is longer than the {steps} steps that it is part of.")
        phases.append(PhaseSpec(steps, warmup, phase.lr_schedule or run.lr_schedule, _peak_rates(run, phase, facts)))

    total = sum(phase.steps for phase in phases)
    stored_total = sum(phase.steps or 0 for phase in stored_phases)
    return ScheduleSpec(tuple(phases), _save_every(options, total, stored_total), _to_store(run, stored, phases))


def _in_steps(steps: int | None, epochs: float | None, epoch_length: int | None) -> int | None:
    """Return a quantity that was given in either unit, or None if it was given in neither."""
    if epochs is None:
        return steps
    if epoch_length is None:
        raise TrainerError("This loader has no length, so epochs need an epoch_length. Or count in steps.")
    return epochs_to_steps(epochs, epoch_length)


def _total_steps(run: ScheduleOptions, stored: ScheduleOptions, facts: ScheduleFacts, epoch_length: int | None) -> int:
    if run.minutes:
        if run.minutes == stored.calibrated_minutes and stored.steps:
            return stored.steps  # timed once, so that the same command gives the same run
        return max(1, round(_SHARE_FOR_STEPS * 60 * run.minutes / facts.seconds_per_step()))
    if steps := _in_steps(run.steps, run.epochs, epoch_length):
        return steps
    if epoch_length is None:
        raise TrainerError("This loader has no length, so the run needs one: give steps or minutes.")
    return default_steps(epoch_length)


def _warmup_from_run(options: Layers, of_run: int | None, earlier: PhaseOptions | ScheduleOptions, steps: int) -> int:
    """Return the warm-up of a phase that names none. `earlier` is that phase as the stored run had it.

    One that is given beside the length, or in a higher layer, is taken at its word. One that comes from a lower layer
    was meant for another length: it stays if it still fits, and otherwise shrinks.
    """
    height = options.height(*_WARMUPS)
    if of_run is not None and height > STORED and height >= options.height(*_LENGTHS):
        return of_run
    inherited = of_run if earlier.warmup_steps is None else earlier.warmup_steps
    if inherited is None:
        return _WARMUP_PERCENT * steps // 100
    fitted_before = earlier.steps is not None and steps >= earlier.steps
    return inherited if inherited <= steps // 2 or fitted_before else steps // _SHRUNK_WARMUP_DIVISOR


def _warmup_depends_on_a_default_batch(options: Layers, run: ScheduleOptions, phase: PhaseOptions) -> bool:
    """Return whether the user cannot know if the warm-up fits: the default batch differs by device and version."""
    has_mixed_units = bool(phase.warmup_epochs or run.warmup_epochs) and not (phase.epochs or run.epochs)
    return has_mixed_units and not options.is_given("batch_size")


def _peak_rates(run: ScheduleOptions, phase: PhaseOptions, facts: ScheduleFacts) -> dict[str, float]:
    """Return the peak learning rate of each group that trains in the phase."""
    groups = facts.group_names
    named = (*(run.group_lr or ()), *(phase.group_lr or ()), *(phase.train or ()))
    if unknown := [name for name in named if name not in groups]:
        hint = did_you_mean(unknown[0], groups)
        raise TrainerError(f"There is no parameter group {unknown[0]!r}; this model has {', '.join(groups)}.{hint}")
    rates = dict.fromkeys(groups, run.lr or facts.default_rate) | dict(facts.auxiliaries) | (run.group_lr or {})
    if phase.lr:
        rates |= {name: phase.lr for name in groups if name not in facts.auxiliaries}
    rates |= phase.group_lr or {}
    return {name: rates[name] for name in groups if name in (phase.train or groups) or name in facts.auxiliaries}


def _save_every(options: Layers, total: int, stored_total: int) -> int:
    asked = options.section(OutputOptions).save_every
    height = options.height("save_every")
    # A stored default follows the new length, or a short trial would fix the interval of a long run.
    if asked is None or (height == STORED and asked == default_save_every(stored_total)):
        return default_save_every(total)
    meant_for_another_length = STORED < height < options.height(*_LENGTHS)
    return min(asked, total) if meant_for_another_length else asked


def _to_store(run: ScheduleOptions, stored: ScheduleOptions, phases: Sequence[PhaseSpec]) -> ScheduleOptions:
    """Return the run's options with every length in steps."""
    unset = dict.fromkeys((*_LENGTHS, *_WARMUPS))
    lengths = [{"steps": phase.steps, "warmup_steps": phase.warmup_steps} for phase in phases]
    in_steps: dict[str, object] = dict(lengths[0])
    if run.phases:
        no_epochs = {"epochs": None, "warmup_epochs": None}
        pairs = zip(run.phases, lengths, strict=True)
        in_steps = {"phases": [phase.model_copy(update=no_epochs | length) for phase, length in pairs]}
    same_length = sum(phase.steps for phase in phases) == stored.steps
    minutes = run.minutes or (run.calibrated_minutes if same_length else None)
    return run.model_copy(update=unset | in_steps | {"calibrated_minutes": minutes})
