from benchmarks import resume_memory
from tests.benchmarks.output import numbers


def test_no_process_holds_a_second_copy_of_the_checkpoint(capfd):
    resume_memory.main(["--megabytes", "120"])
    found = numbers("Process #: .* more, # times the checkpoint's # MB", capfd.readouterr().out)
    assert sorted(rank for rank, _, _ in found) == [0, 1]
    assert all(0.5 < times <= 1.5 and megabytes == 120 for _, times, megabytes in found)
