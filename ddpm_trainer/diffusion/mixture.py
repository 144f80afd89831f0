"""A Gaussian mixture of the training images, whose exact denoiser gives a network its first guess.

It takes a second to fit, and knows at once what a network needs most of a short run to learn: which kinds of image
there are, how common each is, and how distant pixels move together. The network learns what it gets wrong.

    image = mean + basis @ (centre_k + z) + rest,    z ~ N(0, diag(variances)),    rest ~ N(0, rest_variance I)

The basis spans the leading principal components, and `rest` lies outside of it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

SMALLEST_CLUSTER = 4
"""The centre of fewer images would be much like a copy of one."""

_MOST_VALUES, _MOST_IMAGES = 2**23, 2**15  # to find the basis in, and to find the centres in
_CLUSTERED_COMPONENTS, _ITERATIONS, _BLOCK = 64, 6, 512
_NEVER, _LEAST_VARIANCE = -1e4, 1e-5  # a finite log of 0; twice the variance of rounding to 8 bits
_FAINT, _LATEST_HANDOVER = 0.4, -0.5  # the second is a level: a noise of 0.62

Reader = Callable[[range], tuple[Tensor, Tensor]]
"""Places in a fair order -> those images in -1..1, and their class numbers."""


class Mixture(nn.Module):
    def __init__(self, values: int, components: int, classes: int) -> None:
        """`values` is the number in one image. Nothing here trains."""
        super().__init__()
        rank = max(1, min(256, 2 * components, values // 2, 2**22 // values))

        def fixed(*shape: int) -> nn.Parameter:  # DDP would send a buffer again before every step
            return nn.Parameter(torch.zeros(shape), requires_grad=False)

        self.mean, self.basis, self.centres = fixed(values), fixed(values, rank), fixed(components, rank)
        self.variances, self.rest_variance = fixed(rank), fixed(1)
        self.log_weights = fixed(classes + 1, components)  # the last row is for any class
        self.handover = fixed(1)  # the level below which noise drowns the differences within a cluster

    @property
    def switch_half_logsnr(self) -> Tensor:
        """[1]. Below this, noise drowns the differences within a cluster. Checkpoints call it `handover`."""
        return self.handover

    def forward(self, noisy: Tensor, level: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
        """The expected clean image, and the expected centre as an image."""
        with _in_full_precision(noisy.device):  # the scores are small differences of large numbers
            return self._expect(noisy, level, labels)

    def _expect(self, noisy: Tensor, level: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
        signal, noise = level.sigmoid()[:, None], (-level).sigmoid()[:, None]
        centred = noisy.flatten(1) - signal * self.mean
        seen = centred @ self.basis  # [n, rank], which given k is N(signal centre_k, 1 / precision)
        precision = 1 / (signal**2 * self.variances + noise**2)
        scores = (signal * precision * seen) @ self.centres.T - (signal**2 * precision / 2) @ self.centres.square().T
        centre = (scores + self.log_weights[-1 if labels is None else labels]).softmax(1) @ self.centres
        inside = centre + signal * self.variances * precision * (seen - signal * centre)
        gain = signal * self.rest_variance / (signal**2 * self.rest_variance + noise**2)
        clean = self.mean + gain * centred + (inside - gain * seen) @ self.basis.T
        return clean.view_as(noisy), (self.mean + centre @ self.basis.T).view_as(noisy)

    @torch.no_grad()
    def fit(self, read: Reader, examples: int) -> None:
        """On one thread, since other rounding would move images between clusters, and make another run."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            self._fit(read, min(examples, max(_MOST_IMAGES, 16 * len(self.centres))))
        finally:
            torch.set_num_threads(threads)

    def _fit(self, read: Reader, count: int) -> None:
        values, rank = self.basis.shape
        some = read(range(min(count, max(_MOST_VALUES // values, 4 * rank))))[0].flatten(1)
        self.mean.copy_(some.mean(0))
        basis = _leading_components(some - self.mean, rank)

        blocks, energy, size = [], 0.0, max(1, min(_BLOCK, _MOST_VALUES // values))
        for first in range(0, count, size):
            images, labels = read(range(first, min(count, first + size)))
            centred = images.flatten(1) - self.mean
            blocks.append((centred @ basis, labels))
            energy += float(centred.square().sum())
        points, labels = map(torch.cat, zip(*blocks, strict=True))
        rest = (energy - float(points.square().sum())) / (count * max(1, values - rank))
        self.rest_variance.fill_(max(rest, _LEAST_VARIANCE))

        members = _cluster(points[:, :_CLUSTERED_COMPONENTS].contiguous(), len(self.centres))
        centres, sizes = _means(points, members, len(self.centres))
        offsets = points - centres[members]
        variances, rotation = torch.linalg.eigh((offsets.T @ offsets / count).double())  # one covariance for all
        self.variances.copy_(variances.clamp(min=_LEAST_VARIANCE))
        # There (signal / noise)^2 times the greatest variance is faint, so a cluster's true shape hardly matters.
        self.handover.copy_(((_FAINT / self.variances.max()).log() / 2).clamp(max=_LATEST_HANDOVER))
        self.basis.copy_(basis @ rotation.float())
        self.centres.copy_(centres @ rotation.float())

        # A hundredth of each class's weight is spread as for any class, so that none is left without a centre.
        by_class = torch.zeros_like(self.log_weights).index_put_((labels, members), torch.ones(count), accumulate=True)
        weights = by_class / by_class.sum(1, keepdim=True).clamp(min=1) + sizes / (100 * count)
        self.log_weights.copy_(weights.log().clamp(min=_NEVER))


@contextmanager
def _in_full_precision(device: torch.device) -> Iterator[None]:
    """Without autocast and TF32."""
    before = torch.get_float32_matmul_precision() if device.type == "cuda" else None
    try:
        if before:
            torch.set_float32_matmul_precision("highest")
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if before:
            torch.set_float32_matmul_precision(before)


def _leading_components(centred: Tensor, rank: int) -> Tensor:
    """[values, rank], by subspace iteration from a fixed start (Halko et al., 2009, arXiv 0909.4061)."""
    basis = torch.randn(centred.shape[1], rank, generator=torch.Generator().manual_seed(0))
    for _ in range(3):
        basis = torch.linalg.qr(centred.T @ (centred @ basis)).Q
    points = centred @ basis
    return basis @ torch.linalg.eigh((points.T @ points).double()).eigenvectors.flip(1).float()


def _cluster(points: Tensor, count: int) -> Tensor:
    """Each point's cluster, by k-means. A cluster that is too small gives its points to the others."""
    members = _nearest(points, points[:count])
    for iteration in reversed(range(_ITERATIONS)):
        centres, sizes = _means(points, members, count)
        large = sizes >= SMALLEST_CLUSTER
        moving = ~large[members] if iteration == 0 else slice(None)  # at last, so that no large one shrinks again
        members[moving] = large.nonzero()[:, 0][_nearest(points[moving], centres[large])]
    return members


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    bias = -centres.square().sum(1) / 2
    nearness = (torch.addmm(bias, block, centres.T) for block in points.split(_BLOCK))
    return torch.cat([torch.from_numpy(each.numpy().argmax(1)) for each in nearness])  # NumPy's is much the faster


def _means(points: Tensor, members: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Of each cluster, with its size."""
    sizes = members.bincount(minlength=count)
    return points.new_zeros(count, points.shape[1]).index_add_(0, members, points) / sizes.clamp(min=1)[:, None], sizes
