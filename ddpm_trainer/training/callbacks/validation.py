"""The held-out loss at each milestone."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ddpm_trainer.core.randomness import Purpose, seed_globals
from ddpm_trainer.training.callbacks.base import Callback, warning_of_failure
from ddpm_trainer.training.feeds import count_examples, to_device
from ddpm_trainer.training.loaders import shield_workers
from ddpm_trainer.training.replica import scalars_of
from ddpm_trainer.training.run import Run


class Validator(Callback):
    """Averages the model's scalars over held-out batches, from the EMA weights and with the same noise each time."""

    def __init__(self, batches: Iterable[Any]) -> None:
        shield_workers(batches)
        self._batches = batches

    def measure(self, run: Run) -> dict[str, float]:
        device = run.distributed.device
        sums: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        with warning_of_failure("Validation"), run.state.ema_weights():
            seed_globals(run.config.seed, Purpose.HELD_OUT, 0, device)
            for batch in self._batches:
                examples = count_examples(batch) or 1
                for name, value in scalars_of(run.state.model(to_device(batch, device)), device).items():
                    sums[name] += examples * float(value)
                    counts[name] += examples
            return {name: total / counts[name] for name, total in sums.items()}
        return {}
