"""Finding the near duplicates in a set, in time that grows about as the set does.

The search of one part costs the square of its size. So a large set is cut into parts of like pictures, twice and in
different ways, since a cut may fall between two twins.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.data.likeness.edges import Thumbnails
from ddpm_trainer.data.likeness.search import Describer, Index

LARGEST_PART = 8192

_CUTTINGS = 2
_SKETCH_SIZE = 64
_AT_ONCE = 1024


def find_twins(thumbnails: Thumbnails) -> np.ndarray:
    """Return for each picture the place of the first that is the same, directly or by way of others."""
    count = len(thumbnails)
    describe = Describer(thumbnails)
    parts = [torch.arange(count)] if count <= LARGEST_PART else list(_parts(thumbnails, describe))
    links: list[tuple[int, int]] = []
    with ProgressBar("looking for near duplicates", sum(map(len, parts)), "image") as bar:
        for part in filter(lambda part: len(part) > 1, parts):
            its_thumbnails = thumbnails[part]
            index = Index(its_thumbnails, describe)
            for places in torch.arange(len(part)).split(_AT_ONCE):
                queries, found = index.same_pictures(its_thumbnails[places], own_places=places)
                links += zip(part[places[queries]].tolist(), part[found].tolist(), strict=True)
                bar.advance(len(places))
    return first_of_linked(count, links)


def _parts(thumbnails: Thumbnails, describe: Describer) -> Iterator[Tensor]:
    """Yield the places in each part, halving the set along the line between two pictures until the parts are small."""
    generator = torch.Generator().manual_seed(0)
    projection = torch.randn(describe.size, _SKETCH_SIZE, generator=generator)
    blocks = (thumbnails[places] for places in torch.arange(len(thumbnails)).split(_AT_ONCE))
    sketches = torch.cat([(describe(block) + describe(block.flip(2))) @ projection for block in blocks])

    pending = [torch.arange(len(thumbnails))] * _CUTTINGS
    while pending:
        places = pending.pop()
        if len(places) <= LARGEST_PART:
            yield places
        else:
            one, other = sketches[places[torch.randint(len(places), [2], generator=generator)]]
            pending += places[(sketches[places] @ (one - other)).argsort(stable=True)].chunk(2)


def first_of_linked(count: int, links: Iterable[tuple[int, int]]) -> np.ndarray:
    """Return for each of `count` places the lowest that a chain of links leads to, by union-find."""
    parents = list(range(count))

    def root(place: int) -> int:
        while parents[place] != place:
            parents[place] = parents[parents[place]]
            place = parents[place]
        return place

    for link in links:
        lower, higher = sorted(map(root, link))
        parents[higher] = lower
    return np.array([root(place) for place in range(count)], np.int64)
