"""Step arithmetic. A step is one optimizer update, counted from 1, and everything here is a pure function of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise


@dataclass(frozen=True)
class Phase:
    steps: int
    warmup_steps: int
    schedule: str
    peak_rates: Mapping[str, float]
    """Of the parameter groups that train in this phase. The others are frozen."""


@dataclass(frozen=True)
class Plan:
    phases: tuple[Phase, ...]
    save_every: int

    @property
    def ends(self) -> list[int]:
        return list(accumulate(phase.steps for phase in self.phases))

    @property
    def total(self) -> int:
        return self.ends[-1]

    def rates(self, step: int) -> dict[str, float]:
        """The learning rate of each group that trains at this step."""
        phase, end = next((phase, end) for phase, end in zip(self.phases, self.ends, strict=True) if step <= end)
        factor = rate_factor(phase.schedule, step - (end - phase.steps), phase.warmup_steps, phase.steps)
        return {group: factor * peak for group, peak in phase.peak_rates.items()}

    def is_milestone(self, step: int) -> bool:
        return step % self.save_every == 0 or step in self.ends


def rate_factor(schedule: str, step: int, warmup: int, total: int) -> float:
    """In (0, 1]. Warm-up begins one step above zero and decay ends one step above it, so no step is wasted."""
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


def steps_in_epoch(examples: int, batch_size: int) -> int:
    return -(-examples // batch_size)


def steps_in(epochs: float, epoch_length: int) -> int:
    return math.ceil(Fraction(str(epochs)) * epoch_length)  # in floats, 1.1 * 50 is a little over 55


def shares(batch_size: int, parts: int) -> list[range]:
    """Cut a batch's positions into runs whose lengths differ by at most one."""
    return [range(*bounds) for bounds in pairwise(batch_size * part // parts for part in range(parts + 1))]


def default_steps(epoch_length: int) -> int:
    """200 passes, but enough steps to learn from few pictures and not days of them for many."""
    return min(max(200 * epoch_length, 2_000), 100_000)


def default_warmup(steps: int) -> int:
    return 3 * steps // 100


def default_save_every(steps: int) -> int:
    """Five milestones in a short run, one every 5,000 steps in a long one, and never more than 50."""
    return min(steps, max(100, min(-(-steps // 5), 5_000), -(-steps // 50)))
