"""A Gaussian mixture of the training images, whose exact denoiser gives a network its first guess.

It takes a second to fit, and knows at once what a network needs most of a short run to learn: which kinds of image
there are, how common each is, and how distant pixels move together. The network learns what it gets wrong.

    image = mean + basis @ (centre_k + z) + rest,    z ~ N(0, diag(variances)),    rest ~ N(0, rest_variance I)

The basis spans the leading principal components, and `rest` lies outside of it. Below, a *point* is an image's
coordinates in the basis, `rank` is their number, and `values` is the number of values in one image.

The mixture is exported with the model, so it must hold no image: neither as a centre, nor as a direction of the basis.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddpm_trainer.core.devices import in_full_precision
from ddpm_trainer.core.process import using_threads
from ddpm_trainer.diffusion.clusters import SMALLEST_CLUSTER, cluster_means, kmeans, nearest
from ddpm_trainer.diffusion.samplers import gain_that_keeps_variance
from ddpm_trainer.errors import TrainerError

MOST_LEVERAGE = 0.5
"""An image with more has a direction of the basis to itself, and looking along that shows it."""

# Finding the basis.
_MOST_RANK = 256
_MOST_BASIS_VALUES = 2**22
_MOST_VALUES_READ = 2**23  # at once
_LEAST_IMAGES_PER_RANK = 4  # overrules the line above. The mean leverage is the rank over the number of images.
_SUBSPACE_ITERATIONS = 3
_REBUILT_SHARE = 0.8  # of an image's squared distance from the mean
_RANK_CUTOFF = 1e-8

# Finding the centres.
_MOST_IMAGES = 2**15
_LEAST_IMAGES_PER_CLUSTER = 16  # overrules the line above
_CLUSTERED_COMPONENTS = 64  # k-means sees only these leading coordinates
_MOST_VIVID = 3  # times the median centre's likeness to an image
_BLOCK = 512  # images at a time

_LOG_OF_ZERO = -1e4  # kept finite
_LEAST_VARIANCE = 1e-5  # twice the variance of rounding to 8 bits
_LEAST_CAP_ON_THE_REST = 0.003  # a lower one leaves no less grain, and makes the guess at low noise wilder
_ANY_CLASS_DIVISOR = 100  # a hundredth of each class's weight is spread as for any class
_PRIOR_EXAMPLES = 4  # of any kind, which each hidden class is taken to have besides
_TINY_SHARE = 1e-12
_FAINT_SNR = 0.4
_LATEST_SWITCH = -0.5  # a half_logsnr, where sigma is 0.62

Reader = Callable[[range], tuple[Tensor, Tensor]]
"""Places in a fair order -> those images in -1..1, and their class numbers."""

Screen = Callable[[Tensor], Tensor]
"""[n, values] -> whether each is the same picture as a training image."""


class Mixture(nn.Module):
    """A mixture of `components` Gaussians with one covariance, and with weights for each class.

    `values` is the number in one image. Nothing here trains: `fit` sets every parameter.
    """

    def __init__(self, values: int, components: int, classes: int, hidden_classes: int = 0) -> None:
        super().__init__()
        rank = max(1, min(_MOST_RANK, 2 * components, values // 2, _MOST_BASIS_VALUES // values))
        # Checkpoints depend on these names and their order.
        self.mean = _frozen_zeros(values)
        self.basis = _frozen_zeros(values, rank)
        self.centres = _frozen_zeros(components, rank)
        self.variances = _frozen_zeros(rank)
        self.rest_variance = _frozen_zeros(1)
        self.log_weights = _frozen_zeros(classes + 1, components)  # the last row is for any class
        self.handover = _frozen_zeros(1)  # the half log-SNR at which the network takes over
        # log p(cluster | hidden class) - log p(cluster)
        self.hidden_classes = _frozen_zeros(hidden_classes, components) if hidden_classes else None

    def forward(
        self, noisy: Tensor, half_logsnr: Tensor, labels: Tensor | None, hidden: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the expected clean image, and the expected centre as an image. `hidden` weighs the hidden classes."""
        with in_full_precision(noisy.device):  # the log-likelihoods are small differences of large numbers
            log_prior = self.log_weights[-1 if labels is None else labels]
            if hidden is not None and self.hidden_classes is not None:
                log_prior = log_prior + hidden @ self.hidden_classes
            return self._posterior(noisy, half_logsnr, log_prior)[:2]

    def _posterior(self, noisy: Tensor, half_logsnr: Tensor, log_prior: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return those two, and each cluster's probability."""
        alpha = half_logsnr.sigmoid()[:, None]
        sigma = (-half_logsnr).sigmoid()[:, None]
        signal_power, noise_power = alpha**2, sigma**2
        centred = noisy.flatten(1) - alpha * self.mean
        noisy_point = centred @ self.basis  # [n, rank], which given k is N(alpha centre_k, 1 / precision)
        precision = (signal_power * self.variances + noise_power).reciprocal()

        # The posterior over the clusters, [n, components]. Terms that are the same for every cluster are left out.
        cross_term = (alpha * precision * noisy_point) @ self.centres.T
        square_term = (signal_power * precision / 2) @ self.centres.square().T
        posterior = (cross_term - square_term + log_prior).softmax(1)
        centre = posterior @ self.centres

        # A Wiener filter inside the basis, and another outside of it. The second is applied to the whole image, so
        # what it adds inside the basis is taken off again.
        clean_point = centre + alpha * self.variances * precision * (noisy_point - alpha * centre)
        rest_gain = alpha * self.rest_variance / (signal_power * self.rest_variance + noise_power)
        points = torch.stack([clean_point - rest_gain * noisy_point, centre])  # so that the basis is read once
        inside, centre_image = (self.mean + points @ self.basis.T).unbind()
        clean = inside + rest_gain * centred
        return clean.view_as(noisy), centre_image.view_as(noisy), posterior

    def lost_spread(self, offsets: Tensor, sigma: Tensor, next_sigma: Tensor, eta: float) -> Tensor:
        """Return what a clean estimate lacks, inside the basis, for a DDIM step to keep the variance of a cluster.

        `offsets` are noisy images, divided by alpha, less their centres. Both sigmas are [n, 1].
        """
        of_the_mean = self.variances / (self.variances + (sigma / (1 - sigma)).square())
        excess = gain_that_keeps_variance(self.variances, sigma, next_sigma, eta) - of_the_mean
        return ((excess * (offsets.flatten(1) @ self.basis)) @ self.basis.T).view_as(offsets)

    def memberships(self, images: Tensor) -> Tensor:
        """Return [n, components]: the clusters to which clean images may belong, as far as the switch can tell."""
        level = self.handover.expand(len(images))
        return self._posterior(self.handover.sigmoid() * images, level, self.log_weights[-1])[2]

    @torch.no_grad()
    def fit_hidden_classes(self, memberships: Tensor, hidden: Tensor) -> None:
        """Let each hidden class favour its examples' clusters, so that a sample's layout agrees with its class."""
        assert self.hidden_classes is not None
        usual = memberships.mean(0).clamp(min=_TINY_SHARE)
        counts = memberships.new_zeros(self.hidden_classes.shape).index_add_(0, hidden, memberships)
        shares = (counts + _PRIOR_EXAMPLES * usual) / (counts.sum(1, keepdim=True) + _PRIOR_EXAMPLES)
        self.hidden_classes.copy_((shares / usual).log())

    def centre_images(self) -> Tensor:
        """Return the centres of the clusters that are in use, as [n, values]."""
        return self.mean + self.centres[self.log_weights[-1] > _LOG_OF_ZERO] @ self.basis.T

    def count_in_basis(self, read: Reader, examples: int) -> int:
        """Return how many of these images have a direction of the basis to themselves, from which it rebuilds them."""
        points, _, energies = _project(read, min(examples, self._most_images), self.mean, self.basis)
        is_rebuilt = points.square().sum(1) > _REBUILT_SHARE * energies
        return int((is_rebuilt & (_leverages(points)[0] > MOST_LEVERAGE)).sum())

    @property
    def _most_images(self) -> int:
        return max(_MOST_IMAGES, _LEAST_IMAGES_PER_CLUSTER * len(self.centres))

    @torch.no_grad()
    def fit(self, read: Reader, examples: int, are_copies: Screen) -> None:
        """Fit the mixture to the images that `read` gives, of which there are `examples`. No two may be twins.

        It runs on one thread, since other rounding would move images between clusters, and make another run.
        """
        on_all_threads = using_threads(torch.get_num_threads())(are_copies)  # rounding does not grow in a single test
        with using_threads(1):
            self._fit(read, min(examples, self._most_images), on_all_threads)

    def _fit(self, read: Reader, count: int, are_copies: Screen) -> None:
        values, most_rank = self.basis.shape
        components = len(self.centres)

        # The mean and the basis come from the first images.
        most_images = max(_MOST_VALUES_READ // values, _LEAST_IMAGES_PER_RANK * most_rank)
        first_images = read(range(min(count, most_images)))[0]
        self.mean.copy_(first_images.flatten(1).mean(0))
        centred = first_images.flatten(1) - self.mean
        basis = _shared_part(_leading_components(centred, min(most_rank, count // _LEAST_IMAGES_PER_RANK)), centred)
        rank = basis.shape[1]  # the further columns of the parameters stay at zero

        # What the basis misses is the rest. Most of it is smooth, and if that too were taken for white, noise would
        # pass as grain. A narrow network can hardly take grain away, whereas it can easily add what is smooth.
        points, labels, energies = _project(read, count, self.mean, basis)
        rest_energy = float(energies.double().sum()) - float(points.square().sum())
        rest_variance = rest_energy / (count * max(1, values - rank))
        cap = max(_white_variance(first_images), _LEAST_CAP_ON_THE_REST)
        self.rest_variance.fill_(rest_variance).clamp_(_LEAST_VARIANCE, cap)

        # All clusters share one covariance, and the basis is turned to make it diagonal.
        clusters = min(components, count // SMALLEST_CLUSTER)
        assignments = kmeans(points[:, :_CLUSTERED_COMPONENTS].contiguous(), clusters)
        are_vivid = _vivid_among(
            cluster_means(points, assignments, clusters)[0] @ basis.T, centred.view_as(first_images)
        )
        _dissolve(points, assignments, lambda at: are_copies(self.mean + at @ basis.T) | are_vivid(at @ basis.T))
        centres, sizes = cluster_means(points, assignments, components)
        offsets = points - centres[assignments]
        covariance = offsets.T @ offsets / count
        variances, rotation = torch.linalg.eigh(covariance.double())
        unused = (0, most_rank - rank)
        self.variances.copy_(F.pad(variances, unused).clamp(min=_LEAST_VARIANCE))
        self.basis.copy_(F.pad(basis @ rotation.float(), unused))
        self.centres.copy_(F.pad(centres @ rotation.float(), unused))

        # At the switch, (alpha / sigma)^2 times the greatest variance is faint: a cluster's true shape hardly matters.
        faint_half_logsnr = (_FAINT_SNR / self.variances.max()).log() / 2
        self.handover.copy_(faint_half_logsnr.clamp(max=_LATEST_SWITCH))

        self._fit_weights(labels, assignments, sizes)

    def _fit_weights(self, labels: Tensor, assignments: Tensor, sizes: Tensor) -> None:
        """Set how common each cluster is in each class.

        A little of each class's weight is spread as for any class, so that none is left without a centre.
        """
        count = len(labels)
        counts = torch.zeros_like(self.log_weights)  # [classes + 1, components]
        counts.index_put_((labels, assignments), torch.ones(count), accumulate=True)
        shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
        weights = shares + sizes / (_ANY_CLASS_DIVISOR * count)
        self.log_weights.copy_(weights.log().clamp(min=_LOG_OF_ZERO))


def _frozen_zeros(*shape: int) -> nn.Parameter:
    """Return a parameter that does not train. DDP would send a buffer again before every step."""
    return nn.Parameter(torch.zeros(shape), requires_grad=False)


def _leading_components(centred: Tensor, rank: int) -> Tensor:
    """Return an orthonormal basis, [values, rank], of the leading principal components of [n, values].

    It is found by subspace iteration from a fixed start (Halko et al., 2009, arXiv 0909.4061).
    """
    basis = torch.randn(centred.shape[1], rank, generator=torch.Generator().manual_seed(0))
    for _ in range(_SUBSPACE_ITERATIONS):
        basis = torch.linalg.qr(centred.T @ (centred @ basis)).Q
    return basis


def _leverages(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return each point's leverage, [n], and the direction in which it stands out most from the others, [n, rank].

    The leverage, p' (P'P)^-1 p, is the point's share of all the points' sum of squares along that direction.
    """
    points = points.double()
    directions = points @ torch.linalg.pinv(points.T @ points, rtol=_RANK_CUTOFF, hermitian=True)
    return (directions * points).sum(1), directions.float()


def _shared_part(basis: Tensor, centred: Tensor) -> Tensor:
    """Return the basis without the directions that are mostly one image's own. Its largest component comes first."""
    points, kept = centred @ basis, torch.eye(basis.shape[1])
    while kept.shape[1]:
        leverages, directions = _leverages(points @ kept)
        if not (too_high := int((leverages > MOST_LEVERAGE).sum())):
            break
        own = directions[leverages.topk(math.ceil(too_high / 4)).indices]  # without these, many of the others fall
        kept = kept @ torch.linalg.qr(own.T, mode="complete").Q[:, len(own) :]
    return basis @ kept @ _principal_axes(points @ kept)


def _principal_axes(points: Tensor) -> Tensor:
    """Return the rotation, [rank, rank], after which the points spread most along the first coordinate."""
    return torch.linalg.eigh((points.T @ points).double()).eigenvectors.flip(1).float()


def _white_variance(images: Tensor) -> float:
    """Return the most variance that white noise in [n, channels, height, width] can have.

    That is the mean square of the finest diagonal Haar coefficients, as in wavelet denoising.
    """
    checks = images.diff(dim=2).diff(dim=3) / 2  # (a - b - c + d) / 2, which has a norm of 1
    return float(checks.square().mean()) if checks.numel() else math.inf


def _project(read: Reader, count: int, mean: Tensor, basis: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the points of the first `count` images, their labels, and their squared distances from the mean."""
    block_size = max(1, min(_BLOCK, _MOST_VALUES_READ // len(mean)))
    point_blocks = []
    label_blocks = []
    energy_blocks = []
    for first in range(0, count, block_size):
        images, labels = read(range(first, min(count, first + block_size)))
        centred = images.flatten(1) - mean
        point_blocks.append(centred @ basis)
        label_blocks.append(labels)
        energy_blocks.append(centred.square().sum(1))
    return torch.cat(point_blocks), torch.cat(label_blocks), torch.cat(energy_blocks)


def _vivid_among(centres: Tensor, images: Tensor) -> Screen:
    """Return a test for a centre that shows far more of one image's fine detail than is usual among these centres.

    A figure in several costumes makes one: no two of its pictures are the same, and yet their mean shows the figure.
    `centres` are [n, values] and `images` [n, channels, height, width], both without the set's mean.
    """

    def detail(pictures: Tensor) -> Tensor:
        grey = pictures.view(-1, *images.shape[1:]).mean(1)
        return F.normalize(torch.cat([grey.diff(dim=1).flatten(1), grey.diff(dim=2).flatten(1)], dim=1))

    of_images = detail(images)

    def likeness(pictures: Tensor) -> Tensor:
        return (detail(pictures) @ of_images.T).square().amax(1)

    limit = _MOST_VIVID * likeness(centres[centres.any(1)]).nanmedian()
    return lambda pictures: likeness(pictures) > limit


def _dissolve(points: Tensor, assignments: Tensor, are_copies: Screen) -> None:
    """Give the points of each cluster whose centre is a copy to the others, in place, until there is no such centre."""
    changed = assignments.unique()
    while len(changed):
        centres, sizes = cluster_means(points, assignments, int(assignments.max()) + 1)
        copies = changed[are_copies(centres[changed])]
        sizes[copies] = 0
        others, moving = sizes.nonzero()[:, 0], torch.isin(assignments, copies)
        if not moving.any():
            return
        if len(others):
            assignments[moving] = others[nearest(points[moving], centres[others])]
        elif len(copies) > 1:
            assignments[moving] = copies[0]
        else:
            raise TrainerError("These images are so alike that their mean shows one. Give --mixture-clusters 0.")
        changed = assignments[moving].unique()
