"""The default U-Net of each budget, on one set at one image size: its pace, and a run at that pace."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.common import Row, at_pace, batch_size_of, network_size, seconds_in_steps, trainer_for
from benchmarks.race.sets import OwnImages, to_bytes
from ddpm_trainer import Trainer, load
from ddpm_trainer.config.data import ImageOptions
from ddpm_trainer.config.formulas import Budget
from ddpm_trainer.config.networks import NetworkOptions

# So many steps would get the remedies against copying, which slow a step, and which no run of minutes gets.
_ENDLESS = {"steps": 10**6, "dropout": 0, "augment": 0}


@dataclass(frozen=True)
class Candidate:
    """A budget's network, to be tried at any length."""

    images: OwnImages
    budget: Budget

    @property
    def network(self) -> str:
        """Its widths and depth, which name it in the results."""
        sizes = self._sizes()
        return f"{','.join(map(str, sizes.widths))} x{sizes.depth}"

    def trainer(self, out: Path, **flags: object) -> Trainer:
        """Return a trainer of this network, with every other setting left to its default."""
        sizes = self._sizes()
        data = {"data": str(self.images.path), "image_size": self.images.side}
        return trainer_for({**data, "widths": sizes.widths, "depth": sizes.depth, "out": str(out), **flags})

    def run(self, minutes: float, pace: float, out: Path, *, seed: int, count: int) -> tuple[np.ndarray, Row]:
        """Train as --minutes does where a step takes `pace` seconds. Return samples, and the facts of the run."""
        with at_pace(pace):
            trainer = self.trainer(out, minutes=minutes, seed=seed, num_samples=0)
        trainer.train()
        facts = {"steps": trainer.step, "batch_size": batch_size_of(trainer), "parameters": network_size(trainer)}
        return to_bytes(load(out).sample(count)), facts

    def _sizes(self) -> NetworkOptions:
        image = ImageOptions(
            image_size=(self.images.side, self.images.side), channels=3, fit="crop", background="#ffffff"
        )
        sizes = resolve_network(NetworkOptions(), image, self.budget, on_cpu=True)
        assert isinstance(sizes, NetworkOptions)
        return sizes


def time_in_turns(candidates: Sequence[Candidate], turns: int, minutes: float, work: Path) -> list[float]:
    """Return each one's seconds a step: the median over its turns, after one turn in which it settles."""
    trainers = [
        candidate.trainer(work / str(index), **_ENDLESS, stop_after_minutes=minutes, num_samples=0)
        for index, candidate in enumerate(candidates)
    ]
    paces = [[_take_a_turn(trainer) for trainer in trainers] for _ in range(1 + turns)]  # [turn][candidate]
    return [statistics.median(of_one) for of_one in zip(*paces[1:], strict=True)]


def _take_a_turn(trainer: Trainer) -> float:
    steps_before, seconds_before = trainer.step, seconds_in_steps(trainer)
    trainer.train()
    return (seconds_in_steps(trainer) - seconds_before) / (trainer.step - steps_before)
