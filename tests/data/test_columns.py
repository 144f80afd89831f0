import os
from pathlib import Path

import numpy as np
import pytest

from ddpm_trainer import TrainerError
from ddpm_trainer.data.columns import Column


def test_a_column_goes_on_after_its_last_whole_chunk_and_is_then_only_read():
    asked = []

    def compute(rows):
        asked.append(rows)
        if len(asked) == 3:
            raise KeyboardInterrupt
        return np.outer(rows, [1, -1])

    column = Column(Path(), "signs", (10, 2), chunk_rows=3)
    with pytest.raises(KeyboardInterrupt):
        column.open(compute, "computing")
    with Path("column-signs").open("ab") as file:
        file.write(b"half a chunk")
    assert column.rows_missing() == 4
    for _ in range(2):
        assert (column.open(compute, "computing") == np.outer(range(10), [1, -1])).all()
    assert asked == [range(3), range(3, 6), range(6, 9), range(6, 9), range(9, 10)]


def opened(asked):
    column = Column(Path(), "signs", (10, 2), chunk_rows=3)
    return column.open(lambda rows: asked.append(rows.start) or np.outer(rows, [1, -1]), "computing")


def zero_row_4():
    with Path("column-signs").open("r+b") as file:
        file.seek(32)
        file.write(bytes(8))


@pytest.mark.parametrize(
    ("damage", "computed"),
    [
        (zero_row_4, [3]),
        (lambda: os.truncate("column-signs", 50), [6, 9]),
        (lambda: Path("checksums-signs").unlink(), [0, 3, 6, 9]),
        (lambda: Path("column-signs").touch(), []),
    ],
)
def test_only_the_damaged_chunks_are_computed_again(damage, computed):
    opened([])
    damage()
    asked = []
    for _ in range(2):
        assert (opened(asked) == np.outer(range(10), [1, -1])).all()
    assert asked == computed


def test_an_untouched_column_is_not_read_to_be_checked(monkeypatch):
    opened([])
    monkeypatch.delattr("ddpm_trainer.data.columns._checksum_of")
    assert opened([])[9, 0] == 9


def test_a_column_that_is_cut_while_in_use_gives_an_error():
    column = opened([])
    os.truncate("column-signs", 0)
    with pytest.raises(TrainerError, match="cut short"):
        column[np.array([9])]
