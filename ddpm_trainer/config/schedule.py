"""From settings in any unit and any layer to a plan in steps."""

import math
from collections.abc import Callable, Sequence

from ddpm_trainer.config.section import Layers, Values
from ddpm_trainer.config.training import OutputSettings, PhaseSettings, PlanSettings
from ddpm_trainer.errors import TrainerError, did_you_mean
from ddpm_trainer.training import schedule as plan
from ddpm_trainer.training.schedule import Phase, Plan

LENGTHS = ("steps", "epochs", "minutes", "phases")
_WARMUPS = ("warmup_steps", "warmup_epochs")
_SHARE_FOR_STEPS = 0.96  # of --minutes. The rest is for what the timing leaves out: reading, logging and milestones.


def resolve_plan(
    layers: Layers,
    asked: PlanSettings,
    epoch_length: int | None,
    groups: Sequence[str],
    seconds_per_step: Callable[[], float],
) -> tuple[Plan, Values]:
    """The plan, and the settings to store: in steps, so that they give this plan anywhere."""
    epoch_length = asked.epoch_length or epoch_length

    def in_steps(steps: int | None, epochs: float | None) -> int | None:
        if epochs is not None and epoch_length is None:
            raise TrainerError("This loader has no length, so epochs need an epoch_length. Or count in steps.")
        return steps if epochs is None or epoch_length is None else plan.steps_in(epochs, epoch_length)

    stored_cycles = layers.stored.get("phases") or [layers.stored]
    cycles = asked.phases or [PhaseSettings(steps=_total(layers, asked, epoch_length, in_steps, seconds_per_step))]
    phases = []
    for index, cycle in enumerate(cycles):
        steps = in_steps(cycle.steps, cycle.epochs) or 1
        earlier = stored_cycles[index] if index < len(stored_cycles) else {}
        warmup = in_steps(cycle.warmup_steps, cycle.warmup_epochs)
        if warmup is None:
            warmup = _run_warmup(layers, in_steps(asked.warmup_steps, asked.warmup_epochs), earlier, steps)
        if warmup > steps:
            raise TrainerError(f"The warm-up of {warmup} steps is longer than the {steps} steps that it is part of.")
        phases.append(Phase(steps, warmup, cycle.lr_schedule or asked.lr_schedule, _peak_rates(asked, cycle, groups)))

    total = sum(phase.steps for phase in phases)
    save_every = layers.resolve(OutputSettings).save_every or plan.default_save_every(total)
    if layers.height("save_every") == 0 and save_every == plan.default_save_every(_sum_of_steps(stored_cycles)):
        save_every = plan.default_save_every(total)  # a default follows the length, or a trial run would fix it
    if 0 < layers.height("save_every") < layers.height(*LENGTHS):
        save_every = min(save_every, total)

    units = {*LENGTHS, *_WARMUPS, "calibrated_minutes"}
    values = {key: value for key, value in asked.stored().items() if key not in units} | {"save_every": save_every}
    resolved = [
        {key: value for key, value in cycle.stored().items() if key not in units}
        | {"steps": phase.steps, "warmup_steps": phase.warmup_steps}
        for cycle, phase in zip(cycles, phases, strict=True)
    ]
    values |= {"phases": resolved} if asked.phases else resolved[0]
    minutes = asked.minutes or (asked.calibrated_minutes if total == layers.stored.get("steps") else None)
    values |= {"calibrated_minutes": minutes} if minutes else {}
    return Plan(tuple(phases), save_every), values


def _sum_of_steps(cycles: Sequence[Values]) -> int:
    return sum(cycle.get("steps", 0) for cycle in cycles)


def _total(
    layers: Layers,
    asked: PlanSettings,
    epoch_length: int | None,
    in_steps: Callable[[int | None, float | None], int | None],
    seconds_per_step: Callable[[], float],
) -> int:
    if asked.minutes:
        if asked.minutes == layers.stored.get("calibrated_minutes") and "steps" in layers.stored:
            return layers.stored["steps"]
        return max(1, round(_SHARE_FOR_STEPS * 60 * asked.minutes / seconds_per_step()))
    if steps := in_steps(asked.steps, asked.epochs):
        return steps
    if epoch_length is None:
        raise TrainerError("This loader has no length, so the run needs one: give steps or minutes.")
    return plan.default_steps(epoch_length)


def _run_warmup(layers: Layers, asked: int | None, earlier: Values, steps: int) -> int:
    """A warm-up given beside the length or above it is taken at its word. An inherited one stays, or shrinks."""
    height = layers.height(*_WARMUPS)
    if asked is not None and height > 0 and height >= layers.height(*LENGTHS):
        return asked
    inherited = earlier.get("warmup_steps", asked)
    if inherited is None:
        return plan.default_warmup(steps)
    fitted_before = steps >= earlier.get("steps", math.inf)
    return inherited if inherited <= steps // 2 or fitted_before else steps // 10


def _peak_rates(run: PlanSettings, cycle: PhaseSettings, groups: Sequence[str]) -> dict[str, float]:
    for name in (*(run.group_lr or ()), *(cycle.group_lr or ()), *(cycle.train or ())):
        if name not in groups:
            raise TrainerError(
                f"There is no parameter group {name!r}; this model has {', '.join(groups)}.{did_you_mean(name, groups)}"
            )
    assert run.lr is not None
    rates = dict.fromkeys(groups, cycle.lr) if cycle.lr else dict.fromkeys(groups, run.lr) | (run.group_lr or {})
    rates |= cycle.group_lr or {}
    return {name: rates[name] for name in groups if name in (cycle.train or groups)}
