import pytest

from benchmarks import overhead
from tests.benchmarks.output import numbers
from tests.helpers import assert_same_run, succeed


def test_the_bare_loops_take_turns_and_leave_the_run_as_it_was(capsys):
    overhead.main(["--only", "bare", "--recipe", "tiny", "--steps", "20", "--work", "work"])
    output = capsys.readouterr().out
    [[whole]] = numbers("with milestones #", output)
    bare_loops = numbers("Bare, .*: # ms; the whole loop has #%", output)
    assert len(bare_loops) == 2
    for bare, percent in bare_loops:
        assert percent == pytest.approx(100 * bare / whole, rel=0.05, abs=0.1)
    succeed("train --recipe tiny --steps 20 --out alone")
    assert_same_run("work/default", "alone")
