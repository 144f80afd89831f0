import pytest

from benchmarks import sharing
from tests.benchmarks.output import table


def test_it_times_turns_alone_and_beside_a_busy_process(monkeypatch, capsys):
    monkeypatch.setattr(sharing, "KINDS", {"Ours": {}})
    sharing.main(["--recipe", "tiny", "--turns", "1", "--seconds", "0.05"])
    row = table(capsys.readouterr().out)["Ours"]
    assert float(row["Times as slow"]) == pytest.approx(float(row["ms beside it"]) / float(row["ms alone"]), rel=0.05)
