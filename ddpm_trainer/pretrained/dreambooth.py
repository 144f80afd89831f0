"""DreamBooth's prior preservation (Ruiz et al., 2022, arXiv 2208.12242)."""

from collections.abc import Mapping

import torch

from ddpm_trainer.core.batch import Batch, Condition, Prior, Stream
from ddpm_trainer.core.randomness import Purpose, root_key
from ddpm_trainer.data.captioned import CaptionedStream
from ddpm_trainer.data.images.resize import Size


class WithClassImages:
    """A stream in which each example brings a class image along. The step's arithmetic counts the pair as one."""

    def __init__(self, instances: CaptionedStream, class_images: Mapping[Size, Stream], prior_weight: float) -> None:
        """There are `class_images` at each size that the instances have."""
        self._instances = instances
        self._class_images = class_images
        self._prior_weight = prior_weight

    def __len__(self) -> int:
        return len(self._instances)

    def epoch_length(self, batch_size: int) -> int:
        return self._instances.epoch_length(batch_size)

    def batch_at(self, seed: int, step: int, positions: range, batch_size: int, device: torch.device) -> Batch:
        own = self._instances.batch_at(seed, step, positions, batch_size, device)
        count, _, height, width = own.images.shape
        class_images = self._class_images[height, width]
        prior = class_images.batch_at(root_key(seed, Purpose.PRIOR), step, positions, batch_size, device)
        precomputed = [batch.precomputed for batch in (own, prior) if batch.precomputed is not None]
        return Batch(
            images=torch.cat([own.images, prior.images]),
            condition=Condition.join([own.condition, prior.condition]),
            keys=torch.cat([own.keys, prior.keys]),
            positions=own.positions.repeat(2),
            global_size=batch_size,
            prior=Prior(rows=torch.arange(2 * count, device=device) >= count, weight=self._prior_weight),
            precomputed=torch.cat(precomputed) if precomputed else None,
        )
