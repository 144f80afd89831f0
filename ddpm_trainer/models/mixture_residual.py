"""A backbone that only corrects the guess of a Gaussian mixture's exact denoiser."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from ddpm_trainer.config.networks import MixtureSpec
from ddpm_trainer.core.batch import ANY_CLASS, Batch, Condition
from ddpm_trainer.diffusion.mixture import Mixture, Screen
from ddpm_trainer.diffusion.objectives import QUANTILE_MARGIN, Objective
from ddpm_trainer.diffusion.process import alpha_sigma
from ddpm_trainer.models.backbones import Backbone, NoisyImages

VIEWS = 3
"""The inner backbone is shown this many images in place of the noisy one, joined along the channels."""

_QUANTILES = 1024  # at which the objective's training levels are looked at


class MixtureResidual(Backbone):
    """Wraps a backbone, whose prediction is then added to the mixture's."""

    def __init__(self, inner: Backbone, mixture: Mixture, objective: Objective, spec: MixtureSpec) -> None:
        self._inner = inner
        self._mixture = mixture
        self._objective = objective
        self._spec = spec

    def predict(self, images: NoisyImages, condition: Condition) -> Tensor:
        half_logsnr = images.half_logsnr
        clean, centre = self._mixture(images.noisy, half_logsnr, condition.class_ids)
        alpha, sigma = alpha_sigma(half_logsnr)
        epsilon = (images.noisy - alpha * clean) / sigma
        guess = self._objective.target(clean, epsilon, half_logsnr)

        is_corrected = (half_logsnr >= self._mixture.switch_half_logsnr) | (not self._spec.first)
        # Sampling can skip the network. Training always calls it, so that every parameter has a gradient.
        if self._spec.first and not torch.is_grad_enabled() and not is_corrected.any():
            return guess
        # The velocity stands in for the noisy image: it shows what the mixture cannot explain, at a steady scale.
        views = torch.cat([epsilon - clean, clean, centre], dim=1)
        correction = self._inner.predict(images._replace(network_input=views), condition)
        return torch.addcmul(guess, is_corrected.reshape(-1, 1, 1, 1).to(guess.dtype), correction)

    @property
    def switch_half_logsnr(self) -> float:
        return float(self._mixture.switch_half_logsnr)

    @cached_property
    def first_trained_quantile(self) -> float:
        """The share of the objective's training levels that is left to the mixture alone."""
        if not self._spec.first:
            return 0.0
        switch = self._mixture.switch_half_logsnr
        quantiles = torch.linspace(QUANTILE_MARGIN, 1 - QUANTILE_MARGIN, _QUANTILES, device=switch.device)
        return float((self._objective.training_half_logsnr(quantiles) < switch).float().mean())

    def fit(self, read: Callable[[range], Batch], count: int, are_copies: Screen) -> None:
        """Fit the mixture to `count` different images, of which `read` returns those at the given places."""
        self._mixture.fit(partial(_images_and_classes, read), count, are_copies)
        self._mixture.switch_half_logsnr.clamp_(min=-torch.tensor(self._spec.until).logit().item())

    def count_images_held(self, read: Callable[[range], Batch], count: int, are_copies: Screen) -> int:
        """Return how many centres and directions of the mixture show an image. The arguments are as for `fit`."""
        in_centres = int(are_copies(self._mixture.centre_images()).sum())
        return in_centres + self._mixture.count_in_basis(partial(_images_and_classes, read), count)

    def select_classes(self, class_ids: Sequence[int]) -> None:
        self._inner.select_classes(class_ids)
        self._mixture.log_weights.data = self._mixture.log_weights[[*class_ids, ANY_CLASS]]

    def modules(self) -> dict[str, nn.Module]:
        return self._inner.modules() | {"mixture": self._mixture}

    def groups(self) -> dict[str, nn.Module]:
        return self._inner.groups()


def _images_and_classes(read: Callable[[range], Batch], places: range) -> tuple[Tensor, Tensor]:
    batch = read(places)
    class_ids = batch.condition.class_ids
    return batch.images, torch.full([len(places)], ANY_CLASS) if class_ids is None else class_ids
