import gzip
import struct

import numpy as np
import pytest

from benchmarks.race import judges, sets
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.data.cache import open_store


@pytest.fixture(autouse=True)
def without_gpus(monkeypatch):
    """The benchmarks hide the GPUs for good. This shows them again to later tests."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def write_idx(path, values):
    header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
    path.write_bytes(gzip.compress(header + values.astype(np.uint8).tobytes()))


@pytest.fixture
def fashion(tmp_path, monkeypatch):
    """The training split of a small Fashion-MNIST that stands in for Debian's. Its classifier learns briefly."""
    bundled = open_store(None, ReadingOptions())
    folder = tmp_path / "fashion-mnist"
    folder.mkdir()
    for part, rows in (("train", slice(0, 600)), ("t10k", slice(600, 700))):
        write_idx(folder / f"{part}-images-idx3-ubyte.gz", bundled.pixels[rows, ..., 0])
        write_idx(folder / f"{part}-labels-idx1-ubyte.gz", bundled.labels[rows])
    monkeypatch.setattr(sets, "FASHION", folder)
    monkeypatch.setattr(judges, "_CLASSIFIER_STEPS", 30)
    sets.open_set.cache_clear()
    yield sets.open_set("fashion")[0]
    sets.open_set.cache_clear()
