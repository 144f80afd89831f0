"""A backbone that only corrects what a linear regression on the input already gives."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ddpm_trainer.core.batch import Condition
from ddpm_trainer.core.devices import in_full_precision
from ddpm_trainer.diffusion.objectives import Objective
from ddpm_trainer.diffusion.process import alpha_sigma
from ddpm_trainer.diffusion.regression import Positions, Regression
from ddpm_trainer.models.backbones import Backbone, NoisyImages

VIEWS = 2
"""The inner backbone is shown this many images in place of the noisy one, joined along the channels."""

_NEIGHBOURHOOD = 5  # positions to a side
_DETAIL_GAIN = 6  # which brings a photograph's fine detail to about the size of the photograph


class InputResidual(Backbone):
    """Wraps a backbone, whose output then moves the regression's estimate by so many of its standard deviations.

    This is EDM's preconditioning (Karras et al., 2022, arXiv 2206.00364, section 5), about the input and not about 0.
    """

    def __init__(self, inner: Backbone, regression: Regression, objective: Objective) -> None:
        self._inner = inner
        self._regression = regression
        self._objective = objective

    def predict(self, images: NoisyImages, condition: Condition) -> Tensor:
        noisy, half_logsnr = images.noisy, images.half_logsnr
        inputs, known = condition.input_channels, condition.input_known
        assert inputs is not None and known is not None
        with in_full_precision(noisy.device):
            guess, surprise = self._regression(noisy, half_logsnr, inputs, known)
        views = torch.cat([surprise, _fine_detail(guess)], dim=1)
        output = self._inner.predict(images._replace(network_input=views), condition)
        with in_full_precision(noisy.device):
            correction = self._regression.with_posterior_spread(output.to(noisy.dtype), half_logsnr, known)

        alpha, sigma = alpha_sigma(half_logsnr)
        clean = guess + sigma * correction
        epsilon = (noisy - alpha * guess) / sigma - alpha * correction
        a, b = self._objective.target_mix(half_logsnr)
        return a * clean + b * epsilon

    def fit(self, examples: Iterable[tuple[Tensor, Condition]]) -> None:
        """Fit the regression to batches of clean images, each with its encoded condition."""

        def positions(clean: Tensor, condition: Condition) -> Positions:
            inputs, known = condition.input_channels, condition.input_known
            assert inputs is not None and known is not None
            inputs, clean, known = (rearrange(maps, "n c h w -> (n h w) c") for maps in (inputs, clean, known))
            return Positions(inputs, clean, known[:, 0] == 1)

        self._regression.fit(positions(*example) for example in examples)

    def select_classes(self, class_ids: Sequence[int]) -> None:
        self._inner.select_classes(class_ids)

    def modules(self) -> dict[str, nn.Module]:
        return self._inner.modules() | {"regression": self._regression}

    def groups(self) -> dict[str, nn.Module]:
        return self._inner.groups()


def _fine_detail(images: Tensor) -> Tensor:
    """Return how each position differs from those around it. Beside the broad colours, a network would miss that."""
    local_mean = F.avg_pool2d(images, _NEIGHBOURHOOD, stride=1, padding=_NEIGHBOURHOOD // 2, count_include_pad=False)
    return _DETAIL_GAIN * (images - local_mean)
