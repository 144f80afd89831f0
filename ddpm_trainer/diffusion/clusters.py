"""k-means of [n, dimensions] points on the CPU, with no randomness and with no tiny cluster."""

import torch
from torch import Tensor

SMALLEST_CLUSTER = 4
"""The centre of fewer images would be much like a copy of one."""

_KMEANS_ITERATIONS = 6
_BLOCK = 512  # points at a time


def kmeans(points: Tensor, clusters: int) -> Tensor:
    """Return each point's cluster, by k-means. A cluster that is too small gives its points to the others."""
    assignments = nearest(points, points[:clusters])
    for iteration in range(_KMEANS_ITERATIONS):
        centres, sizes = cluster_means(points, assignments, clusters)
        is_large = sizes >= SMALLEST_CLUSTER
        large_clusters = is_large.nonzero()[:, 0]
        # In the last iteration only the points of small clusters move, so that no large one shrinks again.
        is_last = iteration == _KMEANS_ITERATIONS - 1
        moving = ~is_large[assignments] if is_last else slice(None)
        assignments[moving] = large_clusters[nearest(points[moving], centres[is_large])]
    return assignments


def nearest(points: Tensor, centres: Tensor) -> Tensor:
    """Return the index of each point's nearest centre, which has the greatest point . centre - |centre|^2 / 2."""
    bias = -centres.square().sum(1) / 2
    indices = []
    for block in points.split(_BLOCK):
        nearness = torch.addmm(bias, block, centres.T)
        indices.append(torch.from_numpy(nearness.numpy().argmax(1)))  # NumPy's argmax is much the faster
    return torch.cat(indices)


def cluster_means(points: Tensor, assignments: Tensor, clusters: int) -> tuple[Tensor, Tensor]:
    """Return the mean and the size of each cluster. An empty one has a mean of 0."""
    sizes = assignments.bincount(minlength=clusters)
    sums = points.new_zeros(clusters, points.shape[1]).index_add_(0, assignments, points)
    return sums / sizes.clamp(min=1)[:, None], sizes
