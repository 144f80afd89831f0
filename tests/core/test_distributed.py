import pytest

from ddpm_trainer.core.distributed import Distributed


@pytest.mark.parametrize(("rank", "lines"), [(0, 2), (1, 0)])
def test_slow_shared_work_is_reported_to_a_log_file_by_the_main_process_alone(monkeypatch, capsys, rank, lines):
    monkeypatch.setattr("ddpm_trainer.core.console._SECONDS_BETWEEN_LINES", -1)
    distributed = Distributed(timeout=10)
    distributed.rank, distributed.size, distributed.is_main = rank, 2, rank == 0
    monkeypatch.setattr(distributed, "gather", lambda own: [own, own])
    assert distributed.share_out("drawing", [range(3)] * 4, len) == [3] * 4
    assert len(capsys.readouterr().out.splitlines()) == lines
