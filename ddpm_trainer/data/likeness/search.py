"""Finding the pictures of a set that are the same as a given one, and the near duplicates within a set.

A cheap descriptor ranks the set, and the true distance is measured to a few pictures: the first, and ever fewer of the
later ones. Different pictures lie at every distance, with no wide gap among them. So those that lie before a gap are
the same picture, and the set itself says how near that is: far nearer for two pairs of trousers than for two cats.

The search for near duplicates costs the square of a set's size. So a large set is cut into parts of like pictures,
twice and in different ways, since a cut may fall between two twins.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.data.likeness.distance import IDENTITY, Thumbnails, blur, distances, edges, warped, without_margins

# The least factor between the distances on the two sides of a gap. A whole kind of picture, such as boots without a
# heel, also ends in a gap. So the factor grows with the number of pictures before it, to four times at the last.
_GAP, _GROWTH = 2.5, 1 / 4

_RANKS = torch.tensor([0, 1, 2, 3, 5, 7, 11, 15, 31, 63, 127, 255])
_FARTHEST_TWIN = 0.2  # a picture whose likest is farther is taken to have none, which saves measuring the rest
_NOISE = 0.005  # is added to distances before they are divided
_LEAST_BEYOND = 0.25  # stands for the pictures after the last rank, which in a burst of any length are all alike

_DIRECTIONS = 8
_CELLS = 6  # to a side
_TRAINING_PAIRS = 1024
_SHRINKAGE = 0.3
_USUAL_CHANGE = 0.1  # the deviation of each entry of a map
_SHIFT = 0.2  # a tenth of the side
_FRAME = 3  # pixels at the margins, which a zoom or a turn may have filled with anything
_THUMBNAILS_AT_ONCE = 256
_SCORES_AT_ONCE = 2**22

# The maps through which a picture is looked at. The first alone reaches half as far in a ninth of the time.
_SHIFTS = torch.stack(
    [IDENTITY + _SHIFT * torch.tensor([[0, 0, x], [0, 0, y]]) for x, y in product((0, -1, 1), repeat=2)]
)
_UNMOVED = _SHIFTS[:1]

LARGEST_PART = 8192

_CUTTINGS = 2
_SKETCH_SIZE = 64
_AT_ONCE = 1024


class Describer:
    """Gives thumbnails unit vectors, which a small shift, zoom, turn or blur hardly changes.

    They are histograms of the edges' directions (Dalal and Triggs, 2005), whitened by how such changes move those of
    the `examples`.
    """

    size = _DIRECTIONS * _CELLS**2

    def __init__(self, examples: Tensor | Thumbnails) -> None:
        places, repeats = (torch.arange(_TRAINING_PAIRS) * len(examples) // _TRAINING_PAIRS).unique(return_inverse=True)
        originals = examples[places][repeats]
        changes = torch.randn(_TRAINING_PAIRS, 4, generator=torch.Generator().manual_seed(0)) * _USUAL_CHANGE
        zoom, turn, across, down = changes.T
        maps = IDENTITY + torch.stack([zoom, -turn, across, turn, zoom, down], dim=1).view(-1, 2, 3)
        before = _histograms(originals)
        moves = _histograms(blur(warped(originals, maps), 0.7)) - before
        variances, directions = torch.linalg.eigh(moves.T @ moves)
        self._mean = before.mean(0)
        self._whitening = directions * (variances + _SHRINKAGE * variances.mean() + 1e-6).rsqrt()

    def __call__(self, thumbnails: Tensor | Thumbnails) -> Tensor:
        descriptors = torch.empty(len(thumbnails), self.size)
        for places in torch.arange(len(thumbnails)).split(_THUMBNAILS_AT_ONCE):
            descriptors[places] = F.normalize((_histograms(thumbnails[places]) - self._mean) @ self._whitening)
        return descriptors


def _histograms(thumbnails: Tensor) -> Tensor:
    """Return how much edge of each direction is in each inner cell: [n, directions * cells * cells]."""
    angles = torch.arange(_DIRECTIONS) * 2 * math.pi / _DIRECTIONS
    directions = torch.stack([angles.cos(), angles.sin()], dim=1)
    halved = blur(thumbnails, 0.5, thumbnails.shape[1] // 2)
    strengths = torch.einsum("da,nahw->ndhw", directions, edges(halved, sigma=0)).relu_()
    return blur(strengths, 0.5, _CELLS + 2)[..., 1:-1, 1:-1].flatten(1).sqrt()


class Neighbours(NamedTuple):
    """Some pictures of a set for each query, the nearest first. All are [queries, up to 12]."""

    places: Tensor
    distances: Tensor
    gaps: Tensor
    """The width of the widest gap after each picture, as a share of the least that counts."""

    @property
    def are_same(self) -> Tensor:
        return self.gaps >= 1


def _gaps(distances: Tensor, ranks: Tensor) -> Tensor:
    """Return `Neighbours.gaps`. A gap spans two ranks or more, so that one picture cannot hide it."""
    with_beyond = torch.cat([distances, distances[:, -1:].clamp(min=_LEAST_BEYOND)], dim=1)
    factors = (with_beyond[:, torch.searchsorted(ranks, ranks + 2)] + _NOISE) / (distances + _NOISE)
    return (factors / (_GAP * (ranks + 1) ** _GROWTH)).flip(1).cummax(1).values.flip(1)


class Index:
    """A set of thumbnails to search. Of those that have the same number in `groups`, only the likest is returned."""

    def __init__(
        self, thumbnails: Tensor | Thumbnails, describe: Describer | None = None, groups: Tensor | None = None
    ) -> None:
        self._thumbnails = thumbnails
        self._describe = describe or Describer(thumbnails)
        self._descriptors = self._describe(thumbnails)
        self._groups = None if groups is None else groups.unique(return_inverse=True)[1]

    def neighbours(self, queries: Tensor | Thumbnails) -> Neighbours:
        """Return the neighbours of each thumbnail, mirrored or not."""
        return self._search(queries, torch.arange(len(queries)), _SHIFTS, None, len(_RANKS))

    def same_pictures(self, queries: Tensor | Thumbnails, own_places: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the places in `queries` and in the set of pairs that are the same picture. It is for many queries.

        Those that are in the set themselves skip their `own_places`.
        """
        likest = self._search(queries, torch.arange(len(queries)), _UNMOVED, own_places, most=1)
        suspects = (likest.distances[:, 0] < _FARTHEST_TWIN).nonzero()[:, 0]
        if not len(suspects):
            return suspects, suspects
        found = self._search(queries, suspects, _UNMOVED, own_places, len(_RANKS))
        return suspects[found.are_same.nonzero()[:, 0]], found.places[found.are_same]

    def _search(
        self, queries: Tensor | Thumbnails, chosen: Tensor, views: Tensor, own_places: Tensor | None, most: int
    ) -> Neighbours:
        at_once = min(_THUMBNAILS_AT_ONCE, max(1, _SCORES_AT_ONCE // (len(self._thumbnails) * len(views))))
        parts = [
            self._neighbours(queries[part], views, None if own_places is None else own_places[part], most)
            for part in chosen.split(at_once)
        ]
        return Neighbours(*map(torch.cat, zip(*parts, strict=True)))

    def _neighbours(self, queries: Tensor, views: Tensor, own_places: Tensor | None, most: int) -> Neighbours:
        count = len(queries)
        sides = torch.stack([queries, queries.flip(2)], dim=1)  # [count, 2, side, side]
        looked_at = sides.flatten(0, 1)
        if own_places is None:  # one of the set is described as the others are, or its twins would not rank first
            looked_at = without_margins(looked_at, _FRAME)
        seen = warped(looked_at.repeat_interleave(len(views), 0), views.repeat(2 * count, 1, 1))
        descriptors = self._describe(seen).view(count, 2 * len(views), -1)
        scores = (descriptors @ self._descriptors.T).amax(1)  # [count, set]
        available = scores.shape[1]
        if own_places is not None:
            scores[torch.arange(count), own_places] = -torch.inf
            available -= 1
        if self._groups is not None:
            available = int(self._groups.max()) + 1

        ranks = _RANKS[:most].clamp(max=available - 1).unique()
        places = self._at_ranks(scores, ranks)
        best_views = (self._descriptors[places] @ descriptors.mT).argmax(2)
        first = sides[torch.arange(count)[:, None], best_views // len(views)]
        maps = views[best_views % len(views)]
        found = distances(first.flatten(0, 1), self._thumbnails[places.flatten()], maps.flatten(0, 1))
        ordered, order = found.view_as(places).sort(stable=True)
        return Neighbours(places.gather(1, order), ordered, _gaps(ordered, ranks))

    def _at_ranks(self, scores: Tensor, ranks: Tensor) -> Tensor:
        """Return the places that have these ranks by [count, set] scores. A group has one rank, even if it ties."""
        if self._groups is None:
            return scores.topk(int(ranks[-1]) + 1).indices[:, ranks]
        groups = self._groups.expand_as(scores)
        best = scores.new_full((len(scores), int(self._groups.max()) + 1), -torch.inf)
        best.scatter_reduce_(1, groups, scores, "amax")
        tops = torch.where(scores == best.gather(1, groups), torch.arange(scores.shape[1]), 0)
        likest = torch.zeros_like(best, dtype=torch.int64).scatter_reduce_(1, groups, tops, "amax")
        return likest.gather(1, best.topk(int(ranks[-1]) + 1).indices[:, ranks])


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
