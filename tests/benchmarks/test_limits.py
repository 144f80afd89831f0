import sys

import pytest

from tests.benchmarks.output import table

limits = pytest.importorskip("benchmarks.limits")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps private memory")


def test_a_setting_and_a_file_past_their_limits_are_refused_under_the_cap(monkeypatch, capsys):
    monkeypatch.setattr(limits, "_PAST_A_LIMIT", ["train --depth 1000000", "train --data huge"])
    limits.main(["--only", "refusals"])
    rows = table(capsys.readouterr().out).values()
    assert ["over the limit" in row["Last line"] for row in rows] == [True, True]


def test_each_job_is_measured_at_ten_times_its_size(capsys):
    limits.main(["--only", "growth", "--milestones", "1", "--samples", "2"])
    rows = table(capsys.readouterr().out)
    assert list(rows) == ["1 milestones", "10 milestones", "2 samples", "20 samples"]
    assert all(float(row["Peak MiB"]) > 100 for row in rows.values())  # torch alone takes more
