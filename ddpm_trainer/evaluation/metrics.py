"""Distances between two sets of features, each [n, dimensions]."""

import math

import torch
from torch import Tensor

_BLOCK = 1000  # rows at a time, which bounds the memory


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Between Gaussians fitted to the two (Heusel et al., 2017, arXiv 1706.08500, equation 6).

    With covariances A'A and B'B, the trace of the root of their product is the sum of the singular values of AB'.
    That needs no matrix root, and is exact with fewer images than dimensions.
    """
    means = [each.double().mean(0) for each in (first, second)]
    a, b = (
        torch.linalg.qr((each - mean) / math.sqrt(len(each) - 1), mode="r").R
        for each, mean in zip((first, second), means, strict=True)
    )
    traces = a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum()
    return max(0.0, float((means[0] - means[1]).square().sum() + traces))


def kernel_distance(first: Tensor, second: Tensor) -> tuple[float, float | None]:
    """KID, which is unbiased at any count (Binkowski et al., 2018, arXiv 1801.01401), and its standard error.

    The estimates are from disjoint blocks, so their spread is a true error. Too few images give none.
    """
    count = min(len(first), len(second))
    blocks = max(1, min(10, count // 10), math.ceil(max(len(first), len(second)) / 2500) if count > 100 else 1)
    order = torch.Generator().manual_seed(0)  # images may come sorted by class
    parts = (each[torch.randperm(len(each), generator=order)].double().tensor_split(blocks) for each in (first, second))
    estimates = torch.stack([_squared_discrepancy(x, y) for x, y in zip(*parts, strict=True)])
    return float(estimates.mean()), float(estimates.std() / math.sqrt(blocks)) if blocks > 1 else None


def _squared_discrepancy(x: Tensor, y: Tensor) -> Tensor:
    def kernel(left: Tensor, right: Tensor) -> Tensor:
        return (left @ right.T / left.shape[1] + 1) ** 3

    within = (kernel(each, each).fill_diagonal_(0).sum() / (len(each) * (len(each) - 1)) for each in (x, y))
    return sum(within) - 2 * kernel(x, y).mean()


def knn_coverage(queries: Tensor, others: Tensor, neighbours: int = 3) -> float:
    """The share of queries that lie as near to some other as its own third-nearest neighbour does.

    Of samples among real images this is precision, and the other way round it is recall
    (Kynkaanniemi et al., 2019, arXiv 1904.06991, equations 1 and 2).
    """
    reach = torch.cat([torch.cdist(rows, others).kthvalue(neighbours + 1).values for rows in others.split(_BLOCK)])
    return float(
        torch.cat([(torch.cdist(rows, others) <= reach).any(1) for rows in queries.split(_BLOCK)]).double().mean()
    )


def compare(samples: Tensor, reference: Tensor) -> dict[str, float | None]:
    kid, kid_error = kernel_distance(samples, reference)
    return {
        "frechet": frechet_distance(samples, reference),
        "kid": kid,
        "kid_error": kid_error,
        "precision": knn_coverage(samples, reference),
        "recall": knn_coverage(reference, samples),
    }
