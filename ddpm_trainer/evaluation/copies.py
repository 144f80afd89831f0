"""Which samples copy a real image. Good scores do not show it, since copies score best of all. See docs/copies.md."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from ddpm_trainer.data.likeness.distance import Thumbnails
from ddpm_trainer.data.likeness.search import Index
from ddpm_trainer.data.stream import Examples


class Matches(NamedTuple):
    """The nearest real image of each of some pictures. All are [pictures]."""

    rows: np.ndarray
    """In the real images' store."""
    distances: np.ndarray
    gaps: np.ndarray
    """How clearly it stands apart from the other real images. From 1 up, it is the same picture."""

    @property
    def are_copies(self) -> np.ndarray:
        return self.gaps >= 1


class Originals:
    """The real images that samples might be copies of. Near duplicates count as one, or each would excuse the other."""

    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    @property
    def can_tell(self) -> bool:
        """Whether there is a second picture, to show how near different ones come."""
        return len(self.examples.distinct) > 1

    @cached_property
    def _index(self) -> Index:
        store, rows = self.examples.store, self.examples.rows
        return Index(Thumbnails(store.pixels, rows), groups=torch.from_numpy(store.twins[rows]))

    def search(self, pixels: np.ndarray, rows: np.ndarray | None = None) -> Matches:
        """Return the matches of uint8 [n, height, width, channels] of any size, or of some rows of that."""
        places, distances, gaps = (each[:, 0].numpy() for each in self._index.neighbours(Thumbnails(pixels, rows)))
        return Matches(self.examples.rows[places], distances, gaps)

    def are_copies(self, pixels: np.ndarray) -> np.ndarray:
        return self.search(pixels).are_copies
