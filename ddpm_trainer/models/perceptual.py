"""The perceptual losses: a feature loss and a critic on the model's estimate of the clean image, and REPA inside it.

A squared error asks for the mean of all the images that could lie under the noise, and a small network's mean is a
blur. These losses ask for an estimate that looks like one of them.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from ddpm_trainer.config.objectives import CRITIC, PROJECTOR, PerceptualOptions, is_auxiliary
from ddpm_trainer.core.devices import has_native_bf16
from ddpm_trainer.core.images import as_channels
from ddpm_trainer.models.losses import Examined, Judged, LossTerm, with_gradient_of
from ddpm_trainer.models.viewpoints import seen_from_viewpoints
from ddpm_trainer.networks.critic import Critic
from ddpm_trainer.networks.layers import TokenStack
from ddpm_trainer.networks.resnet import MAP_STRIDES, MAP_WIDTHS, ResNetFeatures

_COLOUR_CELL = 8  # pixels to a side
_FIRST_DEEP_MAP = 1  # REPA leaves out the stem's, which is far finer than the tokens
_PROJECTOR_WIDTH = 128


class FrozenFeatures:
    """The frozen network, which the three terms share. It is in no term's `modules`, and so in no checkpoint."""

    def __init__(self, network: ResNetFeatures, options: PerceptualOptions) -> None:
        """`network` must be on the model's device."""
        self._options = options
        # A CPU with instructions for bf16 nearly halves these losses' time by it. Elsewhere the run's precision holds.
        self._in_bf16 = network.mean.is_cpu and has_native_bf16(network.mean.device)
        self._network = network.with_dtype(torch.bfloat16 if self._in_bf16 else torch.float32)

    def precision(self) -> AbstractContextManager[object]:
        return torch.autocast("cpu", torch.bfloat16) if self._in_bf16 else nullcontext()

    def real(self, examples: Examined) -> list[Tensor]:
        return examples.once("real features", lambda: self._of(examples.clean, examples.keys))

    def fake(self, judged: Judged) -> list[Tensor]:
        return judged.once("fake features", lambda: self._of(_guarded(judged.estimate), judged.keys))

    def _of(self, images: Tensor, keys: Tensor) -> list[Tensor]:
        seen = seen_from_viewpoints(images, keys, self._options.loss_scale, self._options.loss_zoom)
        return self._network(as_channels(seen, 3))


class FeatureLoss(LossTerm):
    """The squared distance between the estimate and the clean image, in the frozen network's features."""

    name = "feature_loss"

    def __init__(self, weight: float, features: FrozenFeatures) -> None:
        self._weight = weight
        self._features = features

    def __call__(self, judged: Judged) -> tuple[Tensor, Tensor]:
        with self._features.precision():
            pairs = zip(self._features.fake(judged), self._features.real(judged), strict=True)
            loss = _mean([(fake - real).square().sum(1).float() for fake, real in pairs])
        return loss, self._weight * loss


class CriticLoss(LossTerm):
    """A game against a critic of those features. Each player's loss moves that player alone, so one pass serves both.

    A critic judges one image at a time, so a single image that fools it would do for every sample. The denoising loss
    is what resists that mode collapse, and what leads a network back from it, so it must never be drowned.
    """

    name = "critic_loss"
    most_gradient_ratio = 20  # healthy runs have about 12, and one that collapsed had 100

    def __init__(self, weight: float, features: FrozenFeatures) -> None:
        self._weight = weight
        self._features = features
        self._critic = Critic(MAP_WIDTHS, MAP_STRIDES)

    def __call__(self, judged: Judged) -> tuple[Tensor, Tensor]:
        with self._features.precision():
            fake, real = self._features.fake(judged), self._features.real(judged)
            of_critic = _critic_loss(self._critic, fake, real, judged.sigma)
            return of_critic, of_critic + self._weight * _adversarial_loss(self._critic, fake, judged.sigma)

    def modules(self) -> dict[str, nn.Module]:
        return {CRITIC: self._critic}


class RepaLoss(LossTerm):
    """Representation alignment (Yu et al., 2024, arXiv 2410.06940): a cosine distance, in 0..2.

    The network's tokens are asked to predict the frozen features of the clean image. That tells its deepest layers at
    once what they would otherwise learn slowly, through the pixels. The maps are those that the other terms see, so
    under --loss-zoom a token's target lies up to about a token away from it.
    """

    name = "repa_loss"

    def __init__(self, weight: float, features: FrozenFeatures, network: nn.Module) -> None:
        (stack,) = (module for module in network.modules() if isinstance(module, TokenStack))
        self._weight = weight
        self._features = features
        self._tokens: Tensor | None = None
        self._projector = nn.Sequential(
            nn.Conv2d(stack.positions.shape[1], _PROJECTOR_WIDTH, 1),
            nn.SiLU(),
            nn.Conv2d(_PROJECTOR_WIDTH, sum(MAP_WIDTHS[_FIRST_DEEP_MAP:]), 1),
        )
        # A hook, so that the networks and all that wraps them keep their one output.
        stack.register_forward_hook(self._keep)
        network.register_forward_pre_hook(self._forget)

    def _forget(self, network: nn.Module, inputs: object) -> None:
        self._tokens = None  # or those of a step that ran out of memory would hold on to its graph

    def _keep(self, stack: nn.Module, inputs: object, tokens: Tensor) -> None:
        if torch.is_grad_enabled():
            self._tokens = tokens

    def __call__(self, judged: Judged) -> tuple[Tensor, Tensor]:
        tokens, self._tokens = self._tokens, None
        assert tokens is not None
        with self._features.precision():
            predictions = self._projector(tokens).float().split(list(MAP_WIDTHS[_FIRST_DEEP_MAP:]), dim=1)
            maps = self._features.real(judged)[_FIRST_DEEP_MAP:]
            targets = [_resized(features.float(), tokens.shape[2:]) for features in maps]
            similarities = [F.cosine_similarity(*pair).mean() for pair in zip(predictions, targets, strict=True)]
        loss = 1 - torch.stack(similarities).mean()
        return loss, self._weight * loss

    def modules(self) -> dict[str, nn.Module]:
        return {PROJECTOR: self._projector}


def perceptual_terms(options: PerceptualOptions, features: FrozenFeatures, network: nn.Module) -> list[LossTerm]:
    """Return the terms that have a weight, for a model with this `network`."""
    kinds: list[tuple[float, Callable[[float, FrozenFeatures], LossTerm]]] = [
        (options.feature_loss, FeatureLoss),
        (options.critic_loss, CriticLoss),
        (options.repa_loss, partial(RepaLoss, network=network)),
    ]
    return [kind(weight, features) for weight, kind in kinds if weight]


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


def _mean(maps: Sequence[Tensor]) -> Tensor:
    """Return the mean of the maps' means, so that a coarse map counts as much as a fine one."""
    return torch.stack([values.mean() for values in maps]).mean()


def _resized(features: Tensor, size: Sequence[int]) -> Tensor:
    """Return a map at the tokens' size. A finer one is averaged, so that all of a token's area counts."""
    return F.interpolate(features, list(size), mode="area" if features.shape[2] > size[0] else "bilinear")
