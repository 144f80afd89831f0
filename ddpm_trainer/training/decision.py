"""The one decision of what follows a step: whether to validate, save, sample and stop."""

from collections.abc import Iterable
from typing import NamedTuple

from ddpm_trainer.config.run import RunConfig
from ddpm_trainer.storage.standing import LONGEST_SPIKE
from ddpm_trainer.training.health import Streaks
from ddpm_trainer.training.schedule import is_milestone

_EXPLODED_STEPS_TO_STOP = 20


class StopFlags(NamedTuple):
    """What a process asks for, besides the schedule."""

    signal: int = 0
    """The number of the signal that it has received, or 0."""
    pause: bool = False
    """A hook has paused the run, or --stop-after-minutes have passed."""
    save: bool = False
    """--save-minutes have passed since the last save."""

    @property
    def stop(self) -> bool:
        return bool(self.signal or self.pause)

    @staticmethod
    def reduce_max(of_each_process: Iterable["StopFlags"]) -> "StopFlags":
        """Return the flags that all processes follow: what any of them has asked for."""
        return StopFlags(*map(max, zip(*of_each_process, strict=True)))


class Action(NamedTuple):
    """What follows a step, besides its row in the log."""

    milestone: bool = False
    """Validate, and save under the next milestone's number. Any other save is the rolling one."""
    save: bool = False
    sample: bool = False
    """Write a grid: the milestone's, or else a preview."""
    stop: bool = False
    diverged: bool = False
    """End the run with an error, and save nothing."""


def decide(step: int, streaks: Streaks, flags: StopFlags, config: RunConfig) -> Action:
    """Return what follows a step. This is a pure function, so all processes come to the same answer."""
    if _has_diverged(step, streaks, config):
        return Action(stop=True, diverged=True)

    milestone = is_milestone(config.schedule, step)
    preview = config.output.sample_every > 0 and step % config.output.sample_every == 0
    stop = flags.stop or step == config.last_step
    # After a signal the launcher allows only seconds. The next launch, if there is to be one, samples what is missing.
    in_a_hurry = bool(flags.signal) and step < config.schedule.total_steps
    return Action(
        milestone=milestone,
        save=milestone or preview or stop or flags.save,  # a preview too: no signal is answered while it is sampled
        sample=(milestone or preview) and not in_a_hurry,
        stop=stop,
    )


def _has_diverged(step: int, streaks: Streaks, config: RunConfig) -> bool:
    update = config.update
    if streaks.skipped >= update.max_skips or streaks.exploded >= max(_EXPLODED_STEPS_TO_STOP, update.max_skips):
        return True
    # A launch must not report success while the loss is exploded, even if it has not been so for long.
    if step < config.last_step or streaks.exploded <= LONGEST_SPIKE or not update.max_loss_rise:
        return False
    may_be_bad_batches = streaks.high == streaks.skipped and not streaks.follow_a_change  # the next launch will tell
    return step == config.schedule.total_steps or not may_be_bad_batches
