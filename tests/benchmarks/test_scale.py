import sys

import pytest

from benchmarks import scale
from tests.benchmarks.output import numbers


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_both_sets_are_built_without_torch_and_then_trained_on(capsys):
    scale.main(["--few", "10", "--many", "30", "--repeats", "1", "--steps", "3"])
    output = capsys.readouterr().out
    builds = numbers("# files: build of # in .* peak # MB", output)
    launches = numbers("# files: warm start .* private memory # MB", output)
    assert [(files, decoded) for files, decoded, _ in builds] == [(10, 10), (30, 30), (10, 10)]
    assert [files for files, _ in launches] == [10, 30]
    # With torch in it, or the peak of the process that started it, a build would be as large as a launch.
    assert 0 < max(peak for *_, peak in builds) < min(private for _, private in launches) / 2
