"""--minutes counts its steps by the step that the run will take."""

from types import SimpleNamespace

import pytest

from ddpm_trainer import Trainer
from ddpm_trainer.data.stream import TrainingStream
from tests.helpers import Regression, loader, trainer_for


@pytest.fixture
def clock(monkeypatch):
    """A clock for the timing that moves only when a test moves it."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("ddpm_trainer.training.calibration.time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


@pytest.mark.parametrize(("compiled", "seconds"), [(False, 1), (True, 0.25)])
def test_the_timing_has_the_speed_of_a_compiled_step_without_the_time_to_compile(clock, compiled, seconds):
    class Compilable(Regression):
        first_steps, later_steps = (), 1

        def compile(self):
            self.first_steps, self.later_steps = [100, 100], 0.25

        def forward(self, batch):
            clock.now += self.first_steps.pop() if self.first_steps else self.later_steps
            return super().forward(batch)

    trainer = Trainer(Compilable(), loader(), out="run", minutes=1, compile=compiled)
    assert trainer.total_steps == round(0.96 * 60 / seconds)


def test_the_timing_includes_making_each_batch_of_our_data(clock, pictures, monkeypatch):
    def slowly(*arguments):
        clock.now += 1
        return real(*arguments)

    def tick():
        clock.now += 0.01  # which ends the timing even if no batch is made
        return clock.now

    real = TrainingStream.batch_at
    monkeypatch.setattr(TrainingStream, "batch_at", slowly)
    monkeypatch.setattr("ddpm_trainer.training.calibration.time.perf_counter", tick)
    assert trainer_for(data=str(pictures), recipe="tiny", minutes=1).total_steps == 57
