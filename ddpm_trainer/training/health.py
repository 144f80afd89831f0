"""Judging a run by its losses. docs/guarantees.md states the rule.

There are two bars, since the two mistakes cost differently. A loss above the low one is *high*, which only keeps an
earlier checkpoint on the disk. A loss above the far higher one is *exploded*, which can end the run.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ddpm_trainer.storage.standing import LONGEST_SPIKE

_SETTLING_STEPS = 10  # in which high losses are learnt too, since nothing is known of the noise yet
_RECENCY = 2  # the n-th loss joins the averages with a weight of this over n + 1, so it counts in proportion to n

# A high loss is above the mean by more than both of these.
_MARGIN_IN_MEANS = 2
_MARGIN_IN_DEVIATIONS = 6
_CEILING_IN_MARGINS = 2

_SMALLEST_SCALE = 1.0  # a loss that begins near zero, as a critic's does, says nothing of its later size


class Streaks(NamedTuple):
    """How many steps in a row, up to now, went wrong in each way. Each count includes the steps of the one before."""

    skipped: int = 0
    exploded: int = 0
    high: int = 0
    follow_a_change: bool = False
    """Whether no update has been seen to do well since the learning rate or the clipping was changed."""


@dataclass(frozen=True)
class Health:
    """What a run's losses have been like: a checkpoint's `health` entry. It is the same on every process."""

    count: int = 0
    """The number of losses in the averages."""
    mean: float = 0.0
    deviation: float = 0.0
    """The mean distance of a loss from the mean before it."""
    scale: float = _SMALLEST_SCALE
    """The largest size of the first loss and of any settled mean."""
    ceiling: float = math.inf
    """A loss above this is high whatever the mean. It only falls, so that a slow blow-up cannot become the usual."""
    high_streak: int = 0
    exploded_streak: int = 0
    changed_after: int | None = None
    """The step after which the learning rate or the clipping was last changed."""

    def after_skip(self) -> "Health":
        """Return the health after a step whose loss or gradient was not finite."""
        return replace(self, high_streak=self.high_streak + 1, exploded_streak=self.exploded_streak + 1)

    def after_loss(self, loss: float, max_rise: float) -> "Health":
        """Return the health after a step with a finite loss. With a `max_rise` of 0, any such loss is a good one."""
        if not max_rise or not (self.count or loss):  # a first loss of 0 has no size to go by
            return Health(changed_after=self.changed_after)
        if not self.count:
            return Health(count=1, mean=loss, scale=max(self.scale, abs(loss)), changed_after=self.changed_after)

        if loss > max_rise * self.scale:
            return replace(self, high_streak=self.high_streak + 1, exploded_streak=self.exploded_streak + 1)
        is_high = loss > min(self.mean + self._margin, self.ceiling)
        # A jump stays out of the averages, or a blow-up would take the scale along with it. A drift does not.
        is_drift = loss <= self.mean + _MARGIN_IN_MEANS * abs(self.mean)
        is_learnt = not is_high or is_drift or self.count < _SETTLING_STEPS
        learnt = self._having_learnt(loss) if is_learnt else self
        return replace(learnt, high_streak=self.high_streak + 1 if is_high else 0, exploded_streak=0)

    def in_new_phase(self) -> "Health":
        """Return the health at the start of a phase, whose loss may have another level. Trouble is not forgotten."""
        return self if self.high_streak > LONGEST_SPIKE else replace(self, count=0)

    @property
    def _margin(self) -> float:
        return max(_MARGIN_IN_MEANS * abs(self.mean), _MARGIN_IN_DEVIATIONS * self.deviation)

    def _having_learnt(self, loss: float) -> "Health":
        count = self.count + 1
        weight = _RECENCY / (count + 1)
        mean = self.mean + weight * (loss - self.mean)
        deviation = self.deviation + weight * (abs(loss - self.mean) - self.deviation)
        learnt = replace(self, count=count, mean=mean, deviation=deviation)
        if count <= _SETTLING_STEPS:
            return learnt
        ceiling = mean + _CEILING_IN_MARGINS * learnt._margin
        return replace(learnt, scale=max(self.scale, abs(mean)), ceiling=min(self.ceiling, ceiling))
