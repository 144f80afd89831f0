"""A linear regression of each position of an image on the same position of its input, and its exact denoiser.

    clean = weights @ input + residual,    residual ~ N(0, covariance) over the channels

It takes a moment to fit, and knows at once what the input gives away: an upscaled picture's broad shapes, a grey
picture's brightness, the pixels around a hole. A network is left to learn the residual, at the residual's own scale.
Where there is no input, as in a hole or for guidance, a second Gaussian holds: that of all positions.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ddpm_trainer.diffusion.process import alpha_sigma

_LEAST_VARIANCE = 1e-5  # twice the variance of rounding to 8 bits
_RIDGE = 1e-6  # some channels of an input may be constant, or copies of one another


class Positions(NamedTuple):
    """Some positions of some images."""

    inputs: Tensor
    """[positions, input channels]"""
    clean: Tensor
    """[positions, channels]"""
    known: Tensor
    """[positions] booleans: whether there is an input."""


class Posterior(NamedTuple):
    """What the regression makes of noisy images. Each is [n, channels, height, width]."""

    mean: Tensor
    surprise: Tensor
    """How far the mean is from what the input alone leads one to expect, in standard deviations of the residual.

    It fades to 0 as the noise grows, so a network that is shown it need not learn to ignore pure noise.
    """


class Regression(nn.Module):
    """The regression, and the two Gaussians: 0 without an input, and 1 with. Nothing here trains."""

    def __init__(self, input_channels: int, channels: int) -> None:
        super().__init__()
        # Frozen parameters, since DDP would send a buffer again before every step.
        self.weights = nn.Parameter(torch.zeros(channels, input_channels), requires_grad=False)
        self.mean = nn.Parameter(torch.zeros(channels), requires_grad=False)
        # Each covariance is axes @ diag(variances) @ axes.T.
        self.axes = nn.Parameter(torch.eye(channels).repeat(2, 1, 1), requires_grad=False)
        self.variances = nn.Parameter(torch.ones(2, channels), requires_grad=False)

    def forward(self, noisy: Tensor, half_logsnr: Tensor, inputs: Tensor, known: Tensor) -> Posterior:
        """Return the posterior of the clean images. `known` is [n, 1, height, width], and 1 where there is an input."""
        alpha, _ = alpha_sigma(half_logsnr)
        expected = torch.lerp(self.mean[:, None, None], torch.einsum("ci,nihw->nchw", self.weights, inputs), known)
        difference = noisy - alpha * expected
        wiener_gains = alpha[..., 0] * self.variances / self._noisy_variances(half_logsnr)
        return Posterior(
            mean=expected + self._along_axes(wiener_gains, difference, known),
            surprise=self._along_axes(wiener_gains * self.variances.rsqrt(), difference, known),
        )

    def with_posterior_spread(self, values: Tensor, half_logsnr: Tensor, known: Tensor) -> Tensor:
        """Return values of variance 1, scaled to the posterior's standard deviation over sigma."""
        return self._along_axes((self.variances / self._noisy_variances(half_logsnr)).sqrt(), values, known)

    def _noisy_variances(self, half_logsnr: Tensor) -> Tensor:
        """Return [n, 2, channels]: the variance of a noisy image along each axis of each Gaussian."""
        alpha, sigma = (coefficient[..., 0] for coefficient in alpha_sigma(half_logsnr))
        return alpha**2 * self.variances + sigma**2

    def _along_axes(self, factors: Tensor, images: Tensor, known: Tensor) -> Tensor:
        """Return the images with each position scaled along its Gaussian's axes, by [n, 2, channels] factors."""
        matrices = (self.axes * factors[:, :, None]) @ self.axes.mT  # [n, 2, channels, channels]
        scaled = (matrices.flatten(1, 2) @ images.flatten(2)).unflatten(2, images.shape[2:])
        without_input, with_input = scaled.chunk(2, dim=1)
        return without_input.lerp(with_input, known)

    @torch.no_grad()
    def fit(self, parts: Iterable[Positions]) -> None:
        """Fit by least squares. The sums are in float64, so that their order makes no difference."""
        channels, width = self.weights.shape
        of_known = torch.zeros(width + channels, width + channels, dtype=torch.float64)  # sums of outer products
        of_all = torch.zeros(1 + channels, 1 + channels, dtype=torch.float64)
        known_count = 0
        for inputs, clean, known in parts:
            pairs = torch.cat([inputs, clean], dim=1)[known].double()
            of_known += pairs.T @ pairs
            known_count += len(pairs)
            with_one = torch.cat([torch.ones(len(clean), 1), clean], dim=1).double()
            of_all += with_one.T @ with_one

        mean, covariance = _least_squares(of_all / of_all[0, 0], 1)
        weights, residual_covariance = _least_squares(of_known / max(1, known_count), width)
        variances, axes = torch.linalg.eigh(torch.stack([covariance, residual_covariance]))
        self.mean.copy_(mean[:, 0])
        self.weights.copy_(weights)
        self.axes.copy_(axes)
        self.variances.copy_(variances.clamp(min=_LEAST_VARIANCE))


def _least_squares(moments: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return the weights of y on x and the residual's covariance, from the second moments of (x, y). x has `width`."""
    xx, xy, yy = moments[:width, :width], moments[:width, width:], moments[width:, width:]
    weights = torch.linalg.solve(xx + _RIDGE * torch.eye(width), xy).T
    return weights, yy - weights @ xy
