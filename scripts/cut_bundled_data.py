"""Cut the bundled sample from Debian's dataset-fashion-mnist: the first 600 training images of each class.

apt-get install dataset-fashion-mnist && python scripts/cut_bundled_data.py
"""

import gzip
import struct
from pathlib import Path

import numpy as np

SOURCE = Path("/usr/share/datasets/fashion-mnist")
BUNDLED = Path(__file__).parents[1] / "ddpm_trainer/data/bundled"
CLASSES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle-boot"]
PER_CLASS = 600


def read(name: str, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress((SOURCE / name).read_bytes()), np.uint8, offset=header)


def write(name: str, values: np.ndarray) -> None:
    header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
    (BUNDLED / name).write_bytes(gzip.compress(header + values.tobytes(), mtime=0))


if __name__ == "__main__":
    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    labels = read("train-labels-idx1-ubyte.gz", 8)
    chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:PER_CLASS] for label in range(len(CLASSES))]))
    write("train-images-idx3-ubyte.gz", images[chosen])
    write("train-labels-idx1-ubyte.gz", labels[chosen])
    (BUNDLED / "classes.txt").write_text("\n".join(CLASSES) + "\n")
