"""Whether labelled samples help a classifier: one is trained on real images, on samples, and on both.

All three are tested on real images that neither they nor the generator have seen (Ravuri and Vinyals, 2019, arXiv
1905.10887). The classifier is one hidden layer on the frozen features of the other scores. Those are DINOv2's or
Inception's, and never the ResNet's that the perceptual losses train on.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.core.randomness import keeping_globals

SEEDS = 5

_WIDTH = 128
_DROPOUT = 0.5
_BATCH = 128
_EPOCHS = 40
_MOST_STEPS = 4000
_LEARNING_RATE = 3e-3
_WEIGHT_DECAY = 0.1
_RESAMPLINGS = 2000


class Labelled(NamedTuple):
    """Images as a classifier sees them."""

    features: Tensor
    """[n, dimensions]."""
    labels: Tensor
    """[n]: the numbers of their classes."""

    @classmethod
    def among(cls, classes: list[str], features: Tensor, names: np.ndarray) -> "Labelled":
        """Return the images that are of one of the classes, which are in sorted order."""
        is_known = np.isin(names, classes)
        return cls(features[torch.from_numpy(is_known)], torch.from_numpy(np.searchsorted(classes, names[is_known])))


def measure_usefulness(classes: list[str], real: Labelled, synthetic: Labelled, test: Labelled) -> dict[str, Any]:
    """Return the entry "usefulness" of scores.json. Accuracy is balanced: it is the mean of the classes' recalls."""
    both = Labelled(*map(torch.cat, zip(real, synthetic, strict=True)))
    sets = {"real": real, "synthetic": synthetic, "both": both}
    judged = Labelled(*map(torch.cat, zip(test, synthetic, strict=True)))
    on_test, on_samples = {}, {}  # 1 for each right answer, [seeds, images]
    with ProgressBar("classifiers", len(sets), "set") as bar:
        for name, training in sets.items():
            answers = torch.stack([_classify(training, len(classes), judged.features, seed) for seed in range(SEEDS)])
            on_test[name], on_samples[name] = (answers == judged.labels).double().tensor_split([len(test.labels)], 1)
            bar.advance()

    def by_class(are_right: Tensor, labels: Tensor) -> dict[str, float]:
        return {classes[number]: float(are_right[:, labels == number].mean()) for number in labels.unique().tolist()}

    def summary(name: str) -> dict[str, Any]:
        accuracies = on_test[name] @ _balancing_weights(test.labels)
        return {
            "images": len(sets[name].labels),
            "balanced_accuracy": float(accuracies.mean()),
            "deviation": float(accuracies.std()),
            "by_seed": accuracies.tolist(),
            "recall": by_class(on_test[name], test.labels),
        }

    gains = on_test["both"] - on_test["real"]
    return {
        "test_images": len(test.labels),
        "trained_on": {name: summary(name) for name in sets},
        "gain": float((gains @ _balancing_weights(test.labels)).mean()),
        "gain_interval": gain_interval(gains, test.labels),
        "recognised": by_class(on_samples["real"], synthetic.labels),
    }


def _balancing_weights(labels: Tensor) -> Tensor:
    """Return [n] weights that sum to 1, with the same share for each class that is there."""
    return 1 / (labels.bincount()[labels] * len(labels.unique())).double()


def _classify(training: Labelled, classes: int, queries: Tensor, seed: int) -> Tensor:
    """Train a classifier, and return its class for each query. The seed decides its weights, batches and dropout.

    Every class is drawn equally often. Otherwise a balanced set of samples would gain just by being balanced.
    """
    mean = training.features.mean(0)
    scale = (training.features - mean).square().mean().sqrt().clamp(min=1e-12)
    features, weights = (training.features - mean) / scale, _balancing_weights(training.labels)
    steps = min(_EPOCHS * math.ceil(len(features) / _BATCH), _MOST_STEPS)
    with keeping_globals():
        torch.default_generator.manual_seed(seed)
        layers = nn.Linear(features.shape[1], _WIDTH), nn.ReLU(), nn.Dropout(_DROPOUT), nn.Linear(_WIDTH, classes)
        network = nn.Sequential(*layers)
        optimizer = torch.optim.AdamW(network.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
        for step, batch in enumerate(weights.multinomial(steps * _BATCH, replacement=True).split(_BATCH)):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
            optimizer.zero_grad()
            F.cross_entropy(network(features[batch]), training.labels[batch]).backward()
            optimizer.step()
    with torch.no_grad():
        return network.eval()((queries - mean) / scale).argmax(1)


def gain_interval(gains: Tensor, labels: Tensor) -> list[float]:
    """Return the 95% interval of a gain in balanced accuracy, from its value for each of [seeds, test images].

    It resamples both the seeds and each class's test images. The spread over seeds alone would hide the larger doubt,
    which is the luck of a small test set.
    """
    generator = torch.Generator().manual_seed(0)

    def resampled_weights(count: int) -> Tensor:
        draws = torch.randint(count, (_RESAMPLINGS, count), generator=generator)
        return gains.new_zeros(draws.shape).scatter_add_(1, draws, gains.new_ones(draws.shape)) / count

    over_seeds = resampled_weights(len(gains)) @ gains
    of_classes = [over_seeds[:, labels == number] for number in labels.unique()]
    means = torch.stack([(each * resampled_weights(each.shape[1])).sum(1) for each in of_classes]).mean(0)
    return means.quantile(means.new_tensor([0.025, 0.975])).tolist()
