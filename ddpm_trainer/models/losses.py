"""A model's loss: the denoising loss, a list of further terms, and the scalars that they give for the log."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ddpm_trainer.core.batch import Batch, Condition
from ddpm_trainer.models.backbones import Part

_NOISE_SLICES = 8
_EARLY_WEIGHT = 0.5  # as in arXiv 2512.24176


@dataclass(frozen=True)
class Examined:
    """The examples of one forward pass, and what has been computed of them."""

    clean: Tensor
    """In -1..1, and always in pixels."""
    keys: Tensor
    shared: dict[str, Any] = field(default_factory=dict, kw_only=True)

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """Return something that several parts need, which only the first of them computes."""
        if name not in self.shared:
            self.shared[name] = compute()
        return self.shared[name]


@dataclass(frozen=True)
class Judged(Examined):
    """What the terms of one forward pass are shown."""

    estimate: Tensor
    """Of the clean images, or under an autoencoder of their latents."""
    sigma: Tensor
    """[n]: the noise levels at which the estimates were made."""


class Labeller(Part, ABC):
    """Works out a condition from the examples themselves. Like a term, it is only for training."""

    @abstractmethod
    def __call__(self, examples: Examined) -> Condition: ...


class LossTerm(Part, ABC):
    """A loss beside the denoising loss. It is a mean of what depends on one example alone, so a batch can be split."""

    name: ClassVar[str]
    """Its key in the log."""
    most_gradient_ratio: ClassVar[float | None] = None
    """A limit on the gradient of all terms at the prediction, as a multiple of the denoising loss's."""

    @abstractmethod
    def __call__(self, judged: Judged) -> tuple[Tensor, Tensor]:
        """Return the value to log, and the weighted one to add to the loss."""

    def groups(self) -> dict[str, nn.Module]:
        return self.modules()


def fork(prediction: Tensor, terms: Sequence[LossTerm]) -> tuple[Tensor, Tensor]:
    """Return the prediction twice: for the denoising loss, and for the terms, under the lowest of their limits."""
    limits = [term.most_gradient_ratio for term in terms if term.most_gradient_ratio]
    return fork_with_limit(prediction, min(limits)) if limits else (prediction, prediction)


def training_scalars(losses: Tensor, batch: Batch) -> dict[str, Tensor]:
    """Return the mean of [n] losses, or with prior preservation a weighted sum of two means.

    That sum is from Ruiz et al., 2022, arXiv 2208.12242, equation 2.
    """
    if batch.prior is None:
        return {"loss": losses.mean()}
    instance_loss = 2 * (losses * ~batch.prior.rows).mean()  # each kind is half of the rows
    prior_loss = 2 * (losses * batch.prior.rows).mean()
    return {"loss": instance_loss + batch.prior.weight * prior_loss, "prior_loss": prior_loss}


def with_terms(scalars: dict[str, Tensor], terms: Sequence[LossTerm], judged: Judged) -> dict[str, Tensor]:
    """Return the scalars with the terms beside them. "loss" gains their gradient, and keeps its own value.

    The log's "loss" so stays comparable between runs. A term that is not finite still makes it NaN, and skips the step.
    """
    logged, added = zip(*(term(judged) for term in terms), strict=True)
    total = torch.stack(added).sum()
    loss = scalars["loss"] + (total - total.detach())
    return scalars | {"loss": loss} | {term.name: value for term, value in zip(terms, logged, strict=True)}


def with_early_loss(scalars: dict[str, Tensor], early_loss: Tensor) -> dict[str, Tensor]:
    """Return the scalars with an early head's denoising loss, which joins them as a term does in `with_terms`."""
    loss = scalars["loss"] + _EARLY_WEIGHT * (early_loss - early_loss.detach())
    return scalars | {"loss": loss, "early_loss": early_loss}


def validation_scalars(losses: Tensor, batch: Batch) -> dict[str, Tensor]:
    """Return the mean of [n] losses, and a part of the mean in each slice of the noise levels, the noisiest first.

    Averaged over all the examples of the global batch, each part is its slice's mean loss.
    """
    count = min(_NOISE_SLICES, batch.global_size)
    slice_of_position = torch.arange(batch.global_size, device=losses.device) * count // batch.global_size
    weights = batch.global_size / slice_of_position.bincount()
    slices = slice_of_position[batch.positions]
    scalars = {"loss": losses.mean()}
    for index in range(count):
        scalars[f"loss_by_noise/{index + 1}"] = weights[index] * (losses * (slices == index)).mean()
    return scalars


def with_gradient_of(values: Tensor, surrogate: Tensor) -> Tensor:
    """Return exactly `values`, whose gradient then flows back through `surrogate`."""
    return values.detach() + (surrogate - surrogate.detach())


def fork_with_limit(images: Tensor, most_ratio: float) -> tuple[Tensor, Tensor]:
    """Return two aliases of the images, with a limit on the gradient that flows back through the second.

    For each example, its norm is clipped to `most_ratio` times the norm of the gradient through the first. A ratio of
    one example's own norms depends neither on a loss scale nor on how the batch is split.
    """
    return _LimitedFork.apply(images, most_ratio)


class _LimitedFork(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, most_ratio: float) -> tuple[Tensor, Tensor]:
        context.most_ratio = most_ratio
        return images.view_as(images), images.view_as(images)

    @staticmethod
    def backward(context: Any, first: Tensor, second: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        limit = context.most_ratio * _norms(first)
        size = _norms(second)
        factor = torch.where(size > limit, limit / size, 1.0)
        return torch.addcmul(first, factor, second), None


def _norms(images: Tensor) -> Tensor:
    return torch.linalg.vector_norm(images, dim=(1, 2, 3), keepdim=True)
