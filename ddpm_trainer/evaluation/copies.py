"""Which samples copy a real image, and how often a model does. Copies score best of all. See docs/copies.md."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.data.likeness.distance import Thumbnails
from ddpm_trainer.data.likeness.search import Index
from ddpm_trainer.data.stream import Examples
from ddpm_trainer.evaluation.scoring import plan_scored_samples, sample_bytes
from ddpm_trainer.models.diffusion_model import DiffusionModel

_PLAINLY_COPYING = 0.25
_FURTHER_LOOK = 4  # times the first samples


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


class Copying(NamedTuple):
    """Some samples, as uint8 [n, height, width, channels], and which of them are copies."""

    samples: np.ndarray
    are_copies: np.ndarray

    @property
    def share(self) -> float:
        return float(self.are_copies.mean())


def is_watched(spec: ModelSpec) -> bool:
    """Return whether training and `export` check such a model. Pipelines sample too slowly, and others need inputs."""
    return not (spec.is_pipeline or spec.conditioning.inputs)


def measure_copying(
    model: DiffusionModel,
    examples: Examples,
    are_copies: Callable[[np.ndarray], np.ndarray],
    first: int,
    *,
    is_suspected: bool = False,
) -> Copying:
    """Draw the `first` samples of seed 0, and four times as many if they leave a doubt.

    They do if a few are copies, and for a model that `is_suspected` also if none is.
    """
    request = plan_scored_samples(model, _FURTHER_LOOK * first, 0, model.spec.sampling, examples)
    request = replace(request, batch_size=min(first, request.batch_size))
    batches = request.batches()
    at_first = sum(indices.start < first for indices in batches)

    def look_at(some: list[range]) -> Copying:
        drawn = []
        with ProgressBar("checking for copies", len(some), "batch") as bar:
            for indices in some:
                drawn.append(sample_bytes(model, request, indices))
                bar.advance()
        samples = np.concatenate(drawn)
        return Copying(samples, are_copies(samples))

    found = look_at(batches[:at_first])
    if found.share >= _PLAINLY_COPYING or not (found.share or is_suspected):
        return found
    return Copying(*map(np.concatenate, zip(found, look_at(batches[at_first:]), strict=True)))
