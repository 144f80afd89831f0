import numpy as np

from benchmarks import changed_copies
from tests.benchmarks.output import numbers, table
from tests.helpers import pixels
from tests.scenes import scene


def test_it_counts_found_copies_and_tells_true_duplicates_from_accused_pictures(capsys):
    images = np.stack([np.asarray(scene(seed)) for seed in range(60)])
    np.savez("set.npz", x_train=images[:50], x_test=np.concatenate([images[48:], images[:1, :, ::-1]]))
    changed_copies.main(["set.npz", "--count", "10", "--sheet", "accused.png"])
    output = capsys.readouterr().out
    found = {name: float(row["Found"].rstrip("%")) for name, row in table(output).items()}
    assert found["None"] == found["Mirror"] == 100 > found["Crop to 60% of each side"]
    assert numbers(": # of #", output) == [[3, 13], [2, 2], [1, 11]]
    left, right = np.split(pixels("accused.png")[:96, :192], 2, axis=1)
    assert left.std() > 10 and np.abs(left[:, ::-1] - right).max() <= 1
