"""From each example's denoising loss to the scalars that a model returns: "loss", and others for the log."""

import torch
from torch import Tensor

from ddpm_trainer.core.batch import Batch
from ddpm_trainer.models.perceptual import ExtraLoss

_NOISE_SLICES = 8


def training_scalars(losses: Tensor, batch: Batch) -> dict[str, Tensor]:
    """Return the mean of [n] losses, or with prior preservation a weighted sum of two means.

    That sum is from Ruiz et al., 2022, arXiv 2208.12242, equation 2.
    """
    if batch.prior is None:
        return {"loss": losses.mean()}
    instance_loss = 2 * (losses * ~batch.prior.rows).mean()  # each kind is half of the rows
    prior_loss = 2 * (losses * batch.prior.rows).mean()
    return {"loss": instance_loss + batch.prior.weight * prior_loss, "prior_loss": prior_loss}


def with_extra_loss(scalars: dict[str, Tensor], extra: ExtraLoss) -> dict[str, Tensor]:
    """Return the scalars with further terms beside them. "loss" gains their gradient, and keeps its own value.

    The log's "loss" so stays comparable between runs. A term that is not finite still makes it NaN, and skips the step.
    """
    loss = scalars["loss"] + (extra.total - extra.total.detach())
    return scalars | {"loss": loss} | extra.terms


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
