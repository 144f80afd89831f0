"""Distances between two sets of features, each [n, dimensions]."""

import math

import torch
from torch import Tensor

_ROWS_AT_ONCE = 1000  # bounds the memory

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
    mean = features.double().mean(0)
    scaled = (features - mean) / math.sqrt(len(features) - 1)
    return mean, torch.linalg.qr(scaled, mode="r").R


def kernel_distance(first: Tensor, second: Tensor) -> tuple[float, float | None]:
    """Return KID, which is unbiased at any count (Binkowski et al., 2018, arXiv 1801.01401), and its standard error.

    The estimates are from disjoint blocks, so their spread is a true error. Too few images give none.
    """
    blocks = _kid_block_count(len(first), len(second))
    generator = torch.Generator().manual_seed(0)

    def shuffled_blocks(features: Tensor) -> tuple[Tensor, ...]:
        order = torch.randperm(len(features), generator=generator)  # images may come sorted by class
        used = order[: blocks * _KID_LARGEST_BLOCK]  # a far larger set has more than the other has blocks for
        return features[used].double().tensor_split(blocks)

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
    rank = neighbours + 1  # the nearest is the point itself
    radii = torch.cat([torch.cdist(rows, others).kthvalue(rank).values for rows in others.split(_ROWS_AT_ONCE)])
    covered = torch.cat([(torch.cdist(rows, others) <= radii).any(1) for rows in queries.split(_ROWS_AT_ONCE)])
    return float(covered.double().mean())


def compare(samples: Tensor, reference: Tensor) -> dict[str, float | None]:
    """Return every score of `samples` against `reference`, by name."""
    kid, kid_error = kernel_distance(samples, reference)
    return {
        "frechet": frechet_distance(samples, reference),
        "kid": kid,
        "kid_error": kid_error,
        "precision": knn_coverage(samples, reference),
        "recall": knn_coverage(reference, samples),
    }
