"""Sets of pictures to score. They stay on the disk, so that 50,000 take no more memory than a few."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.files import explaining_write_errors
from ddpm_trainer.data.private_cache import check_free_space, private_folder
from ddpm_trainer.data.stream import Examples
from ddpm_trainer.evaluation.features import in_batches
from ddpm_trainer.models.sampling import SampleRequest

NO_CLASS = ""


@dataclass(frozen=True)
class Pictures:
    """Some rows of an array that is mapped from a file."""

    pixels: np.ndarray
    """uint8 [any number, height, width, channels]."""
    rows: np.ndarray
    labels: np.ndarray
    """For each of `rows`, the name of its class, or `NO_CLASS`."""

    @classmethod
    def first_of(cls, examples: Examples, count: int | None = None) -> "Pictures":
        """Return up to `count` examples. They are ordered by a hash, so the first are a fair draw."""
        store, rows = examples.store, examples.rows[:count]
        return cls(store.pixels, rows, class_names(store.classes, store.labels[rows]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, places: np.ndarray | slice) -> np.ndarray:
        return np.asarray(self.pixels[self.rows[places]])

    def batches(self) -> Iterator[np.ndarray]:
        return (self[places] for places in in_batches(np.arange(len(self))))

    @property
    def classes(self) -> list[str]:
        return sorted(set(self.labels.tolist()) - {NO_CLASS})


def class_names(classes: Sequence[str], numbers: np.ndarray) -> np.ndarray:
    """Return the name for each number of a class, where -1 is for none."""
    return np.array([*classes, NO_CLASS])[numbers]


def draw_to_disk(
    draw: Callable[[range], np.ndarray], request: SampleRequest, distributed: Distributed, cache: Path
) -> np.ndarray:
    """Return the request's samples on the main process, mapped from a file that has no name and goes when they do.

    The processes take the batches in turn, and `draw` gives one. All but the main process get no samples.
    """
    batches, size = request.batches(), distributed.size
    with explaining_write_errors(cache):
        folder = private_folder(cache)
    with (
        explaining_write_errors(folder),
        tempfile.TemporaryFile(dir=folder) as file,
        ProgressBar("drawing", request.count, "image") as bar,
    ):
        for first in range(0, len(batches), size):
            own = batches[first : first + size][distributed.rank :][:1]
            drawn = np.concatenate([batch for part in distributed.gather(list(map(draw, own))) for batch in part])
            shape = (request.count, *drawn.shape[1:])
            if distributed.is_main:
                if not first:
                    check_free_space(folder, drawn.itemsize * math.prod(shape), "--count")
                file.write(drawn.tobytes())
                bar.advance(len(drawn))
        file.flush()
        return np.memmap(file, drawn.dtype, "r", shape=shape) if distributed.is_main else drawn[:0]
