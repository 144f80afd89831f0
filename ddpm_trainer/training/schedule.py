"""Step arithmetic. A step is one optimizer update, counted from 1, and everything here is a pure function of it."""

import math
from bisect import bisect_left
from itertools import pairwise

from ddpm_trainer.config.schedule import ScheduleSpec


def learning_rates(schedule: ScheduleSpec, step: int) -> dict[str, float]:
    """Return the learning rate of each parameter group that trains at this step."""
    index = bisect_left(schedule.phase_ends, step)
    phase = schedule.phases[index]
    steps_before = schedule.phase_ends[index] - phase.steps
    factor = rate_factor(phase.lr_schedule, step - steps_before, phase.warmup_steps, phase.steps)
    return {group: factor * peak for group, peak in phase.peak_rates.items()}


def is_milestone(schedule: ScheduleSpec, step: int) -> bool:
    return step % schedule.save_every == 0 or step in schedule.phase_ends


def rate_factor(schedule: str, step: int, warmup: int, total: int) -> float:
    """Return the factor on the peak learning rate, in (0, 1].

    Warm-up begins one step above zero and decay ends one step above it, so no step is wasted.
    """
    if step <= warmup:
        return step / warmup
    left = total - step + 1
    match schedule:
        case "constant":
            return 1.0
        case "linear":
            return left / (total - warmup)
        case "cosine":
            return math.sin(math.pi / 2 * left / (total - warmup)) ** 2  # (1 + cos(pi * progress)) / 2
        case "wsd":
            return min(1.0, left / min(total - warmup, math.ceil(total / 2)))
        case "inverse-sqrt":
            return math.sqrt(max(warmup, 1) / step)
    raise ValueError(schedule)


def split_batch(batch_size: int, parts: int) -> list[range]:
    """Cut a batch's positions into ranges whose lengths differ by at most one."""
    bounds = [batch_size * part // parts for part in range(parts + 1)]
    return [range(first, last) for first, last in pairwise(bounds)]
