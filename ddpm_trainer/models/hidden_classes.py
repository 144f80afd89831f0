"""Hidden classes: clusters of a frozen network's features, which give unlabelled pictures the gains of labelled ones.

A network that is told the kind of picture need not guess it, and can be guided toward it (Hu et al., 2023, arXiv
2210.06462; Adaloglou et al., 2024, arXiv 2403.00570). Training labels each example by its nearest centre. Sampling
draws each class as often as it occurs, from the first noise, so that a sample still depends on its noise alone.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ddpm_trainer.config.objectives import HIDDEN_CENTRES
from ddpm_trainer.core.batch import ANY_CLASS, Batch, Condition
from ddpm_trainer.diffusion.clusters import cluster_means, kmeans
from ddpm_trainer.models.conditioning import HiddenClasses
from ddpm_trainer.models.losses import Examined, Labeller
from ddpm_trainer.models.perceptual import FrozenFeatures
from ddpm_trainer.networks.resnet import MAP_WIDTHS

_FAR_AWAY = 10.0  # the features' means are no longer than 1


class NearestCentre(Labeller):
    """Gives each example its hidden class, from the features that the perceptual losses need anyway."""

    def __init__(self, classes: HiddenClasses, features: FrozenFeatures) -> None:
        self._classes = classes
        self._features = features
        self._centres = nn.Embedding.from_pretrained(torch.zeros(classes.count, MAP_WIDTHS[-1]))

    def __call__(self, examples: Examined) -> Condition:
        distances = (self._points(examples)[:, None] - self._centres.weight).square().sum(2)
        choices = torch.arange(self._classes.count, device=distances.device)
        return Condition(hidden_classes=(distances.argmin(1, keepdim=True) == choices).float())

    def _points(self, examples: Examined) -> Tensor:
        with self._features.precision():
            return self._features.real(examples)[-1].float().mean((2, 3))

    @torch.no_grad()
    def fit(self, batches: Iterable[Batch]) -> Tensor:
        """Find some examples' centres, and how common each is in each of the user's classes. Return their own, [n]."""
        point_blocks, label_blocks = [], []
        for batch in batches:
            point_blocks.append(self._points(Examined(batch.images, batch.keys)).cpu())
            labels = batch.condition.class_ids
            label_blocks.append(torch.full([len(batch.keys)], ANY_CLASS) if labels is None else labels.cpu())
        points, count = torch.cat(point_blocks), self._classes.count
        assignments = kmeans(points, count)
        centres, sizes = cluster_means(points, assignments, count)
        self._centres.weight.copy_(centres.where(sizes[:, None] > 0, _FAR_AWAY))
        self._classes.set_shares(torch.cat(label_blocks), assignments)
        return assignments

    def modules(self) -> dict[str, nn.Module]:
        return {HIDDEN_CENTRES: self._centres}
