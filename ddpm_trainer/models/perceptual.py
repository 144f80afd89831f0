"""The perceptual losses: a feature loss and a critic on the model's estimate of the clean image, and REPA inside it.

A squared error asks for the mean of all the images that could lie under the noise, and a small network's mean is a
blur. These losses ask for an estimate that looks like one of them.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from ddpm_trainer.config.perceptual import CRITIC, PROJECTOR, PerceptualSpec, is_auxiliary
from ddpm_trainer.core.process import has_native_bf16
from ddpm_trainer.core.randomness import Purpose, uniform
from ddpm_trainer.data.augment import shift
from ddpm_trainer.models.gradient_paths import fork_with_limit, with_gradient_of
from ddpm_trainer.models.parts import Part
from ddpm_trainer.models.repa import RepaLoss
from ddpm_trainer.networks.critic import Critic
from ddpm_trainer.networks.resnet import MAP_STRIDES, MAP_WIDTHS, ResNetFeatures

_COLOUR_CELL = 8  # pixels to a side
_FIRST_DEEP_MAP = 1  # REPA leaves out the stem's, which is far finer than the tokens
_JITTER = 1  # pixels each way
_MOST_GRADIENT_RATIO = 20  # to the denoising loss's. Healthy runs have about 12, and one that collapsed had 100.


class ExtraLoss(NamedTuple):
    """What is added to the denoising loss, and its terms before their weights, by their names in the log."""

    total: Tensor
    terms: dict[str, Tensor]


class PerceptualLoss(Part):
    """All three. Each is a mean over examples of what depends on one example alone, so a batch can be split."""

    def __init__(self, spec: PerceptualSpec, features: ResNetFeatures, network: nn.Module) -> None:
        """`features` must be on the model's device. It is not among `modules`, which keeps it out of checkpoints."""
        self._spec = spec
        # A CPU with instructions for bf16 nearly halves these losses' time by it. Elsewhere the run's precision holds.
        self._in_bf16 = features.mean.is_cpu and has_native_bf16()
        self._features = features.with_dtype(torch.bfloat16 if self._in_bf16 else torch.float32)
        self._critic = Critic(MAP_WIDTHS, MAP_STRIDES) if spec.critic_weight else None
        self._repa = RepaLoss(network, MAP_WIDTHS[_FIRST_DEEP_MAP:]) if spec.repa_weight else None

    def fork(self, prediction: Tensor) -> tuple[Tensor, Tensor]:
        """Return the network's prediction twice: for the denoising loss, and for these losses.

        With a critic, the gradient of these losses is clipped to a multiple of the denoising loss's. A critic judges
        one image at a time, so a single image that fools it would do for every sample. The denoising loss is what
        resists that mode collapse, and what leads a network back from it, so it must never be drowned.
        """
        return (prediction, prediction) if self._critic is None else fork_with_limit(prediction, _MOST_GRADIENT_RATIO)

    def __call__(self, estimate: Tensor, clean: Tensor, sigma: Tensor, keys: Tensor) -> ExtraLoss:
        """Compare images in -1..1 with the estimates that were made of them at [n] noise levels `sigma`."""
        # On a fixed grid, the frozen network's strides would print a fine check pattern on every image.
        quantiles = uniform(keys, Purpose.JITTER, [2])

        def features_of(images: Tensor) -> list[Tensor]:
            return self._features(_as_rgb(shift(images, quantiles, _JITTER)))

        spec, terms, weighted = self._spec, {}, []
        with torch.autocast("cpu", torch.bfloat16) if self._in_bf16 else nullcontext():
            real = features_of(clean)
            if spec.judges_the_estimate:
                fake = features_of(_guarded(estimate))
                distances = [(a - b).square().sum(1).float() for a, b in zip(fake, real, strict=True)]
                terms["feature_loss"] = _mean(distances)
                weighted.append(spec.feature_weight * terms["feature_loss"])
            if self._critic is not None:
                # Each player's loss moves that player alone, so one backward pass serves both.
                terms["critic_loss"] = _critic_loss(self._critic, fake, real, sigma)
                weighted += [terms["critic_loss"], spec.critic_weight * _adversarial_loss(self._critic, fake, sigma)]
            if self._repa is not None:
                terms["repa_loss"] = self._repa(real[_FIRST_DEEP_MAP:])
                weighted.append(spec.repa_weight * terms["repa_loss"])
        return ExtraLoss(torch.stack(weighted).sum(), terms)

    def modules(self) -> dict[str, nn.Module]:
        modules = {CRITIC: self._critic, PROJECTOR: self._repa.projector if self._repa else None}
        return {name: module for name, module in modules.items() if module is not None}

    def groups(self) -> dict[str, nn.Module]:
        return self.modules()


def without_auxiliaries(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a checkpoint's weights without those that only training needs."""
    return {name: tensor for name, tensor in weights.items() if not is_auxiliary(name)}


def _critic_loss(critic: Critic, fake: Sequence[Tensor], real: Sequence[Tensor], sigma: Tensor) -> Tensor:
    """Return the critic's cross-entropy: 2 log 2 if it cannot tell the two apart, and 0 if it always can."""
    pairs = zip(critic([features.detach() for features in fake], sigma), critic(real, sigma), strict=True)
    return _mean([F.softplus(of_fake) + F.softplus(-of_real) for of_fake, of_real in pairs])


def _adversarial_loss(critic: Critic, fake: Sequence[Tensor], sigma: Tensor) -> Tensor:
    """Return the network's non-saturating loss, -log P(real) (Goodfellow et al., 2014, arXiv 1406.2661).

    It pushes hardest where the critic is sure, which is where the estimate is worst.
    """
    constants = {name: parameter.detach() for name, parameter in critic.named_parameters()}
    return _mean([F.softplus(-logits) for logits in functional_call(critic, constants, (fake, sigma))])


def _guarded(estimate: Tensor) -> Tensor:
    """Return the estimate in range, with no gradient for what these losses would spoil."""
    # A true clamp: a gradient that passed through it would let the critic drive pixels ever further out.
    estimate = estimate.clamp(-1, 1)
    # The denoising loss alone decides what is outside of the band. Here it would become a colour cast, or speckle.
    return with_gradient_of(estimate, _band_pass(estimate))


def _band_pass(images: Tensor) -> Tensor:
    """Return the images without their broad colours and without their finest check pattern."""
    smooth = F.pad(images, (1, 1, 1, 1), mode="replicate")
    for _ in range(2):  # which makes the filter (1, 2, 1) / 4, down and across
        smooth = (smooth[:, :, 1:] + smooth[:, :, :-1]) / 2
        smooth = (smooth[..., 1:] + smooth[..., :-1]) / 2
    cells = F.avg_pool2d(smooth, _COLOUR_CELL, ceil_mode=True)
    return smooth - F.interpolate(cells, images.shape[2:], mode="bilinear")


def _as_rgb(images: Tensor) -> Tensor:
    """Return three channels: grey is repeated, and transparency is left out."""
    return images[:, :3].expand(-1, 3, -1, -1)


def _mean(maps: Sequence[Tensor]) -> Tensor:
    """Return the mean of the maps' means, so that a coarse map counts as much as a fine one."""
    return torch.stack([values.mean() for values in maps]).mean()
