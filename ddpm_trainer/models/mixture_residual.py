"""A backbone that only corrects the guess of a Gaussian mixture's exact denoiser."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from ddpm_trainer.config.networks import MixtureOptions
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.core.batch import ANY_CLASS, Batch, Condition
from ddpm_trainer.diffusion.mixture import Mixture, Screen
from ddpm_trainer.diffusion.objectives import QUANTILE_MARGIN, SPACING_POWER, Objective
from ddpm_trainer.diffusion.process import alpha_sigma
from ddpm_trainer.models.backbones import Backbone, ClosedForm, Levels, NoisyImages

VIEWS = 3
"""The inner backbone is shown this many images in place of the noisy one, joined along the channels."""

_COLOURS = 3  # the channels before any mask
# Below this share of the network's first sigma, restored colour would come as speckle. It is no simple fraction, on
# which a step could fall and leave the choice to rounding.
_COLOUR_DECIDED = 0.77
_QUANTILES = 1024  # at which the objective's training levels are looked at


class MixtureResidual(Backbone):
    """Wraps a backbone, whose prediction is then added to the mixture's."""

    def __init__(self, inner: Backbone, mixture: Mixture, objective: Objective, spec: MixtureOptions) -> None:
        self._inner = inner
        self._mixture = mixture
        self._objective = objective
        self._spec = spec

    def predict(self, images: NoisyImages, condition: Condition) -> Tensor:
        half_logsnr = images.half_logsnr
        clean, centre = self._mixture(images.noisy, half_logsnr, condition.class_ids, condition.hidden_classes)
        alpha, sigma = alpha_sigma(half_logsnr)
        epsilon = (images.noisy - alpha * clean) / sigma
        guess = self._objective.target(clean, epsilon, half_logsnr)

        is_corrected = (half_logsnr >= self._mixture.handover) | (not self._spec.mixture_first)
        # Sampling can skip the network. Training always calls it, so that every parameter has a gradient.
        if self._spec.mixture_first and not torch.is_grad_enabled() and not is_corrected.any():
            return guess
        # The velocity stands in for the noisy image: it shows what the mixture cannot explain, at a steady scale.
        views = torch.cat([epsilon - clean, clean, centre], dim=1)
        correction = self._inner.predict(images._replace(network_input=views), condition)
        return torch.addcmul(guess, is_corrected.reshape(-1, 1, 1, 1).to(guess.dtype), correction)

    def predict_to_sample(self, images: NoisyImages, condition: Condition, sampling: SamplingOptions) -> Tensor:
        """Return the prediction, with the colour that the sampler's next step would lose, if that is asked for.

        The perceptual losses make an estimate as rich in light and shade as a real image. They hardly see hue, so in
        that it is still a mean, and a few long steps toward means end in pale pictures.
        """
        prediction = self.predict(images, condition)
        if not sampling.restore_colour:
            return prediction
        handover = self._mixture.handover  # before it, the mixture's own steps are short and lose nothing
        level = images.half_logsnr.maximum(handover)
        alpha, sigma = alpha_sigma(level)
        is_wanted = (images.half_logsnr >= handover) & (sigma.flatten() > _COLOUR_DECIDED * (-handover).sigmoid())
        if not torch.is_grad_enabled() and not is_wanted.any():  # an export traces with gradients, and cannot branch
            return prediction
        _, centre = self._mixture(images.noisy, level, condition.class_ids, condition.hidden_classes)
        sigmas = sigma.flatten(1), (sigma.flatten(1) - self._step_length(sampling)).clamp(min=0)
        lost = self._mixture.lost_spread(images.noisy / alpha - centre, *sigmas, sampling.eta)
        colours, others = lost.split([_COLOURS, lost.shape[1] - _COLOURS], dim=1)
        hues = torch.cat([colours - colours.mean(1, keepdim=True), 0 * others], dim=1)
        clean = is_wanted.reshape(-1, 1, 1, 1) * hues
        return prediction + self._objective.target(clean, -alpha * clean / sigma, level)

    def _step_length(self, sampling: SamplingOptions) -> Tensor:
        """Return how far sigma falls in each of `even_levels` but the last. It reads no value, so it can be traced."""
        first, steps = (-self._mixture.handover).sigmoid(), sampling.sample_steps
        return (first - _last_sigma(first, steps, sampling.final_noise)) / (steps - 1) if steps > 1 else first

    def sampling_levels(self, objective: Objective, sampling: SamplingOptions, strength: float) -> Levels:
        """Return the levels of any --mixture-steps down to the switch, and those of a few network calls after it.

        So few would make a `strength` below 1 coarse, so it is also the share of the noise that they begin at.
        """
        if not sampling.mixture_steps:
            return super().sampling_levels(objective, sampling, strength)
        switch = float(self._mixture.handover)
        steps = max(1, round(strength * sampling.sample_steps))
        if strength < 1:
            return Levels([], even_levels(with_share_of_noise(switch, strength), steps, sampling.final_noise))
        return Levels(
            levels_before_switch(switch, sampling.mixture_steps), even_levels(switch, steps, sampling.final_noise)
        )

    def closed_form_at(self, half_logsnr: float) -> ClosedForm | None:
        is_alone = self._spec.mixture_first and torch.tensor(half_logsnr) < self._mixture.handover.cpu()
        return self._closed_form if is_alone else None

    def _closed_form(self, noisy: Tensor, half_logsnr: Tensor, condition: Condition) -> Tensor:
        return self._mixture(noisy, half_logsnr, condition.class_ids, condition.hidden_classes)[0]

    @cached_property
    def first_trained_quantile(self) -> float:
        """The share of the objective's training levels that is left to the mixture alone."""
        if not self._spec.mixture_first:
            return 0.0
        switch = self._mixture.handover
        quantiles = torch.linspace(QUANTILE_MARGIN, 1 - QUANTILE_MARGIN, _QUANTILES, device=switch.device)
        return float((self._objective.training_half_logsnr(quantiles) < switch).float().mean())

    def fit(self, read: Callable[[range], Batch], count: int, are_copies: Screen) -> None:
        """Fit the mixture to `count` different images, of which `read` returns those at the given places."""
        self._mixture.fit(partial(_images_and_classes, read), count, are_copies)
        self._mixture.handover.clamp_(min=-torch.tensor(self._spec.mixture_until).logit().item())

    def fit_hidden_classes(self, images: Iterable[Tensor], hidden: Tensor) -> None:
        """Tell the mixture the [n] hidden classes of some batches of images."""
        self._mixture.fit_hidden_classes(torch.cat([self._mixture.memberships(each).cpu() for each in images]), hidden)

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


def levels_before_switch(switch: float, steps: int) -> list[float]:
    """Return half log-SNRs from pure noise to `switch`. The first steps, which decide the colour, are the shortest."""
    progress = torch.linspace(0, 1, steps + 1, dtype=torch.float64)[:-1] ** SPACING_POWER
    alphas = progress / (1 + math.exp(-switch))
    return [*alphas.logit().tolist(), switch]


def even_levels(first: float, steps: int, final_noise: float) -> list[float]:
    """Return the half log-SNRs at which `steps` steps begin, evenly spaced in sigma from `first` on, and then +inf."""
    first_sigma = torch.tensor(-first, dtype=torch.float64).sigmoid()
    sigmas = torch.linspace(first_sigma, _last_sigma(first_sigma, steps, final_noise), steps, dtype=torch.float64)
    return [first, *(-sigmas[1:].logit()).tolist(), math.inf]


def _last_sigma(first_sigma: Tensor, steps: int, final_noise: float) -> Tensor:
    """Return `final_noise`, kept between one step's length and half of the first sigma."""
    return (first_sigma / steps).clamp(min=final_noise).minimum(first_sigma / 2)


def with_share_of_noise(half_logsnr: float, share: float) -> float:
    """Return the level whose sigma is that share of this level's."""
    return math.log((1 + math.exp(half_logsnr)) / share - 1)
