"""Distances between two sets of features, each [n, dimensions]."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

# These bound the memory.
_ROWS_AT_ONCE = 8192
_DISTANCES_AT_ONCE = 2**22

_MOST_NEIGHBOURS = 50_000  # of one set, for precision and recall, whose cost is its square. Their paper takes so many.
_CPU = torch.device("cpu")

# KID's blocks, in images of one set.
_KID_USUAL_BLOCKS = 10
_KID_SMALLEST_BLOCK = 10
_KID_LARGEST_BLOCK = 2500


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return the Frechet distance between Gaussians fitted to the two sets.

    Heusel et al., 2017, arXiv 1706.08500, equation 6. With covariances A'A and B'B, the trace of the root of their
    product is the sum of the singular values of AB'. That needs no matrix root, and is exact with fewer images than
    dimensions.
    """
    first_mean, a = _fit_gaussian(first)
    second_mean, b = _fit_gaussian(second)
    mean_term = (first_mean - second_mean).square().sum()
    trace_term = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return max(0.0, float(mean_term + trace_term))


def _fit_gaussian(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean, and a matrix R such that the covariance is R'R, in float64."""
    blocks = features.split(_ROWS_AT_ONCE)
    mean = torch.stack([block.double().sum(0) for block in blocks]).sum(0) / len(features)
    root = mean.new_empty(0, len(mean))
    for block in blocks:  # R'R is the sum of squares of all the rows so far, so R can stand in for them
        root = torch.linalg.qr(torch.cat([root, block - mean]), mode="r").R
    return mean, root / math.sqrt(len(features) - 1)


def kernel_distance(first: Tensor, second: Tensor) -> tuple[float, float | None]:
    """Return KID, which is unbiased at any count (Binkowski et al., 2018, arXiv 1801.01401), and its standard error.

    The estimates are from disjoint blocks, so their spread is a true error. Too few images give none.
    """
    blocks = _kid_block_count(len(first), len(second))
    generator = torch.Generator().manual_seed(0)

    def shuffled_blocks(features: Tensor) -> Iterator[Tensor]:
        order = torch.randperm(len(features), generator=generator)  # images may come sorted by class
        used = order[: blocks * _KID_LARGEST_BLOCK]  # a far larger set has more than the other has blocks for
        return (features[rows].double() for rows in used.tensor_split(blocks))

    pairs = zip(shuffled_blocks(first), shuffled_blocks(second), strict=True)
    estimates = torch.stack([_squared_mmd(x, y) for x, y in pairs])
    error = float(estimates.std() / math.sqrt(blocks)) if blocks > 1 else None
    return float(estimates.mean()), error


def _kid_block_count(first_size: int, second_size: int) -> int:
    """Return the usual number of blocks: fewer if they would be too small, and more if they would be too large."""
    smaller, larger = sorted((first_size, second_size))
    wanted = max(_KID_USUAL_BLOCKS, math.ceil(larger / _KID_LARGEST_BLOCK))
    return max(1, min(wanted, smaller // _KID_SMALLEST_BLOCK))


def _squared_mmd(x: Tensor, y: Tensor) -> Tensor:
    """Return the unbiased estimate of the squared maximum mean discrepancy, with KID's cubic kernel."""

    def kernel(left: Tensor, right: Tensor) -> Tensor:
        return (left @ right.T / left.shape[1] + 1) ** 3

    def mean_within(features: Tensor) -> Tensor:
        pairs = len(features) * (len(features) - 1)
        return kernel(features, features).fill_diagonal_(0).sum() / pairs

    return mean_within(x) + mean_within(y) - 2 * kernel(x, y).mean()


def knn_coverage(queries: Tensor, others: Tensor, neighbours: int = 3) -> float:
    """Return the share of `queries` that lie within the radius of at least one of `others`.

    A point's radius is the distance to its own k-th nearest neighbour, where k = `neighbours`. For samples among real
    images this is precision, and the other way round it is recall (Kynkaanniemi et al., 2019, arXiv 1904.06991,
    equations 1 and 2).
    """

    def distances_from(points: Tensor) -> Iterator[Tensor]:
        return (torch.cdist(rows, others) for rows in points.split(max(1, _DISTANCES_AT_ONCE // len(others))))

    rank = neighbours + 1  # the nearest is the point itself
    radii, done = others.new_empty(len(others)), 0  # a list of small parts would pin each freed block in the heap
    for block in distances_from(others):
        radii[done : done + len(block)] = block.topk(rank, largest=False).values[:, -1]
        done += len(block)
    return sum(int((block <= radii).any(1).sum()) for block in distances_from(queries)) / len(queries)


def compare(samples: Tensor, reference: Tensor, device: torch.device = _CPU) -> dict[str, float | None]:
    """Return every score of `samples` against `reference`, by name. Neighbours are searched for on the `device`."""
    kid, kid_error = kernel_distance(samples, reference)
    ours, theirs = samples[:_MOST_NEIGHBOURS].to(device), reference[:_MOST_NEIGHBOURS].to(device)
    return {
        "frechet": frechet_distance(samples, reference),
        "kid": kid,
        "kid_error": kid_error,
        "precision": knn_coverage(ours, theirs),
        "recall": knn_coverage(theirs, ours),
    }
