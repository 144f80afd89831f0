import os
import signal

import pytest
import torch

from ddpm_trainer import Hook, Trainer
from ddpm_trainer.training.stops import StopSignals
from tests.helpers import Regression, loader


def switches():
    return (
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        "CUBLAS_WORKSPACE_CONFIG" in os.environ,
    )


@pytest.mark.parametrize("length", [{"steps": 1}, {"minutes": 1, "stop_at_step": 1}])
def test_the_switches_hold_during_training_and_neither_before_nor_after(length, monkeypatch):
    class Looking(Hook):
        def after_step(self, trainer):
            seen.append(switches())

    monkeypatch.setattr("ddpm_trainer.training.calibration._MOST_SECONDS", 0.01)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    trainer = Trainer(Regression(), loader(), out="run", threads=2, deterministic=True, hooks=[Looking()], **length)
    seen = [switches()]
    trainer.train()
    assert [*seen, switches()] == [(1, False, False), (2, True, True), (1, False, False)]


def test_a_failure_puts_the_switches_back():
    class Failing(Hook):
        def after_step(self, trainer):
            raise OSError

    before = switches()
    with pytest.raises(OSError):
        Trainer(Regression(), loader(), out="run", steps=1, threads=2, deterministic=True, hooks=[Failing()]).train()
    assert switches() == before


def test_under_windows_a_dead_launcher_is_noticed_though_its_number_stays(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    signals = StopSignals()
    assert not signals.received
    monkeypatch.setattr("psutil.pid_exists", lambda pid: pid != os.getppid())
    assert signals.received == signal.SIGTERM
