import torch

from benchmarks import launches
from tests.benchmarks.output import table


def test_the_plain_step_at_64_px_has_at_most_700_launches_and_no_wait(capsys):
    launches.main(["fp32, Muon$"])
    (row,) = table(capsys.readouterr().out).values()
    assert row["Parameters"] == "7.0M" and row["Waits"] == "0"
    assert all(int(row[part]) for part in launches.PARTS) and int(row["Launches"]) <= 700


def test_views_are_free_a_reading_is_a_wait_and_foreach_off_its_fast_path_counts_each_tensor():
    tensors = [torch.ones(2, 3) for _ in range(5)]
    transposed = [torch.ones(3, 2).T for _ in range(5)]
    with launches.Launches() as fast:
        torch._foreach_add_(tensors, [tensor.view(2, 3) for tensor in tensors])
    with launches.Launches() as slow:
        torch._foreach_add_(tensors, transposed)
    with launches.Launches() as reading:
        tensors[0][0, 0].item()
    assert (fast.counts.total(), slow.counts.total(), fast.waits, reading.waits) == (1, 5, 0, 1)
