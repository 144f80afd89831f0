"""Augmentation, as a pure function of each example's key."""

import torch
from torch import Tensor

from ddpm_trainer.config.data import UsageOptions
from ddpm_trainer.core.batch import Batch
from ddpm_trainer.core.randomness import Purpose, uniform
from ddpm_trainer.data.transfer import send

_HEIGHT, _WIDTH = 2, 3  # the dimensions of [n, channels, height, width]


def augment(batch: Batch, spec: UsageOptions, host_keys: Tensor | None = None) -> Batch:
    """Return the batch with each image mirrored and moved by its own key, and its input along with it.

    `batch.precomputed` must hold each image's views along its second dimension: as it is, and for --flip mirrored.
    `host_keys` are the batch's keys on the CPU, where hashing so few of them launches nothing.
    """
    if not spec.flip and not spec.shift:
        return batch if batch.precomputed is None else batch._replace(precomputed=batch.precomputed[:, 0])
    keys = batch.keys if host_keys is None else host_keys
    quantiles = send(uniform(keys, Purpose.AUGMENT, [3]), batch.images.device)
    is_mirrored = (quantiles[:, 0] < 0.5)[:, None, None, None]

    def vary(images: Tensor) -> Tensor:
        if spec.flip:
            images = torch.where(is_mirrored, images.flip(_WIDTH), images)
        return shift(images, quantiles[:, 1:], spec.shift) if spec.shift else images

    inputs, views = batch.condition.input_images, batch.precomputed
    return batch._replace(
        images=vary(batch.images),
        condition=batch.condition._replace(input_images=None if inputs is None else vary(inputs)),
        precomputed=None if views is None else torch.where(is_mirrored, views[:, -1], views[:, 0]),
    )


def shift(images: Tensor, quantiles: Tensor, most: int) -> Tensor:
    """Move each image down and across by up to `most` pixels each way, as [n, 2] quantiles in (0, 1) decide."""
    down, across = _offsets(quantiles, most).unbind(1)
    return _shift_along(_shift_along(images, down, _HEIGHT), across, _WIDTH)


def _offsets(quantiles: Tensor, most: int) -> Tensor:
    """Return whole numbers from -most to most, all equally likely, for quantiles in (0, 1)."""
    return (quantiles * (2 * most + 1)).long().clamp(max=2 * most) - most


def _shift_along(images: Tensor, offsets: Tensor, dimension: int) -> Tensor:
    """Move each image by its offset along one dimension. What moves in at an edge repeats the edge."""
    side = images.shape[dimension]
    sources = (torch.arange(side, device=images.device) - offsets[:, None]).clamp(0, side - 1)  # [n, side]
    shape = [len(images), 1, 1, 1]
    shape[dimension] = side
    return images.gather(dimension, sources.reshape(shape).expand_as(images))
