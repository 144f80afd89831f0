import os
import threading
import time
from contextlib import contextmanager

import pytest
import torch

from ddpm_trainer.core import spinning
from ddpm_trainer.core.process import using_threads

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="for Linux")


@pytest.mark.parametrize(("cpus", "threads", "free"), [(2, 2, 0), (16, 8, 8)])
def test_teams_outnumber_the_cpus_for_as_long_as_the_cores_are_too_few(monkeypatch, cpus, threads, free):
    def loads(*_):
        for load in (0.1, 1, 0.6, 0.1, 0, 1):
            events.append(load)
            yield free + load

    @contextmanager
    def teams(count):
        assert threads + count * (threads - 1) > cpus
        events.append("sleep")
        yield
        events.append("spin")

    events = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpus)))
    monkeypatch.setattr(spinning, "_cores_used_by_others", loads)
    monkeypatch.setattr(spinning, "_sleeping_teams", teams)
    spinning._watch(threads, threading.Event())
    assert events == [0.1, 1, "sleep", 0.6, 0.1, "spin", 0, 1, "sleep", "spin"]


def test_a_crowded_machine_changes_no_bit_and_leaves_no_thread(monkeypatch):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(spinning, "_TOLERATED_SHORTAGE", -1000)
    monkeypatch.setattr(spinning, "_SECONDS_BETWEEN_LOOKS", 0.001)
    values, before = torch.rand(2**20), threading.active_count()
    with using_threads(2):
        alone = values.sum()
        with spinning.yielding_to_other_processes():
            assert any(threading.active_count() > before + 1 or time.sleep(0.01) for _ in range(1000))
            assert torch.equal(values.sum(), alone) and torch.get_num_threads() == 2
    assert threading.active_count() == before
