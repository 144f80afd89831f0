from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from benchmarks import flops
from tests.benchmarks.output import table


def test_each_row_has_its_networks_size_and_shares_out_a_whole_step(monkeypatch, capsys):
    monkeypatch.setitem(flops._PEAK_MATRIX_SIDE, "cpu", 64)
    flops.main(["1 minute|transformer", "--seconds", "0", "--batch-size", "2"])
    rows = table(capsys.readouterr().out)
    sizes = {name: row["Parameters"] for name, row in rows.items()}
    assert sizes == {"`unet`, 1 minute": "0.19M", "`transformer`": "0.99M"}  # as in docs/speed.md
    for row in rows.values():
        shares = [int(row[kind].rstrip("%")) for kind in ("Products", "Attention", "Norms", "Rest", "Optimizer")]
        assert sum(shares) == pytest.approx(100, abs=2.5)
    assert not Path("results").exists()


def test_attention_is_counted_and_is_a_kind_of_its_own():
    heads, tokens, width = 2, 16, 8
    query = torch.ones(1, heads, tokens, width)

    def attend():
        F.scaled_dot_product_attention(query, query, query)

    assert flops.count_operations(attend) == 2 * (2 * heads * tokens**2 * width)
    _, attention, norms, _ = flops.shares_by_kind(attend, "cpu")
    assert attention > 0 and norms == 0
