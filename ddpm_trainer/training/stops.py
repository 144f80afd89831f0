"""Everything that can ask for a stop or a save between steps: signals, a pause, and two timers."""

import math
import time
from collections.abc import Callable

from ddpm_trainer.training.checkpointer import Checkpointer
from ddpm_trainer.training.decision import StopFlags
from ddpm_trainer.training.run import Run
from ddpm_trainer.training.signals import StopSignals


class Stops:
    """Gathers those requests into flags. The time of --stop-after-minutes runs from when this is made."""

    def __init__(
        self, run: Run, signals: StopSignals, checkpointer: Checkpointer, pause_requested: Callable[[], bool]
    ) -> None:
        self._distributed = run.distributed
        self._signals = signals
        self._checkpointer = checkpointer
        self._pause_requested = pause_requested
        self._deadline = time.monotonic() + 60 * (run.config.launch.stop_after_minutes or math.inf)

    def local_flags(self) -> StopFlags:
        """Return what this process asks for."""
        return StopFlags(
            signal=self._signals.received,
            pause=self._pause_requested() or time.monotonic() > self._deadline,
            save=self._distributed.is_main and self._checkpointer.is_due,
        )

    def poll_after_outputs(self, *, after_save: bool) -> StopFlags:
        """Return the flags of all processes once more, where that costs no waiting, and otherwise none.

        A request that came during a step's outputs then need not wait for a whole further step. Asking is free for a
        single process, and for several that have just waited for a save. Any others see it after the next step.
        """
        if self._distributed.size > 1 and not after_save:
            return StopFlags()
        return StopFlags.reduce_max(self._distributed.gather(self.local_flags()))
