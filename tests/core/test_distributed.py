from types import SimpleNamespace

import pytest

from ddpm_trainer.core import distributed
from ddpm_trainer.errors import TrainerError
from tests.helpers import succeed


@pytest.mark.parametrize(("rank", "lines"), [(0, 2), (1, 0)])
def test_slow_shared_work_is_reported_to_a_log_file_by_the_main_process_alone(monkeypatch, capsys, rank, lines):
    monkeypatch.setattr("ddpm_trainer.core.console._SECONDS_BETWEEN_LINES", -1)
    process = distributed.Distributed(timeout=10)
    process.rank, process.size, process.is_main = rank, 2, rank == 0
    monkeypatch.setattr(process, "gather", lambda own: [own, own])
    assert process.share_out("drawing", [range(3)] * 4, len) == [3] * 4
    assert len(capsys.readouterr().out.splitlines()) == lines


def test_gloo_that_cannot_connect_names_the_variable_to_set(monkeypatch):
    def new_group(backend, timeout):
        assert timeout.total_seconds() == 10
        raise RuntimeError("Gloo connectFullMesh failed with Connection refused")

    monkeypatch.setattr(distributed.dist, "new_group", new_group)
    with pytest.raises(TrainerError, match=r"connectFullMesh.*GLOO_SOCKET_IFNAME"):
        distributed._open_side_channel(timeout=10)


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, None), (False, "gloo")])
def test_without_nccl_as_under_windows_gpus_connect_over_gloo(monkeypatch, has_nccl, backend):
    monkeypatch.setattr(distributed.dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(distributed, "Accelerator", lambda kwargs_handlers, **_: kwargs_handlers[0].to_kwargs())
    assert distributed._connect(10, cpu=False).get("backend") == backend


def test_one_process_needs_no_distributed_support(tiny, monkeypatch):
    without_support = SimpleNamespace(is_available=lambda: False)  # such a build lacks nearly every other name
    monkeypatch.setattr("ddpm_trainer.core.distributed.dist", without_support)
    tiny("--out run --steps 1")
    succeed("sample run --count 1 --steps 1 --out drawn")
