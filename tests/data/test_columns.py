from pathlib import Path

import numpy as np
import pytest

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
