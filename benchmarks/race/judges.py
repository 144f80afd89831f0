"""Two unrelated sets of features: DINOv2's, and those of a small classifier that is trained on the real images."""

import math
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import photograph_scores
from benchmarks.race.sets import ImageSet, OwnImages, Split, open_set, to_floats
from ddpm_trainer.evaluation.features import Extractor
from ddpm_trainer.evaluation.metrics import compare, frechet_distance

JUDGES = {"classifier": "Classifier", "dinov2": "DINOv2"}
"""Each judge's key in a row of results, and its title."""

FEW = 50  # the peers' stock networks take too long to draw more on a CPU, so everyone is also scored at this count
_FEWEST_REFERENCES = 1000

_DINOV2 = "dinov2"
_DINOV2_SIDE = 112  # still over three times the images' own, at a quarter of the cost of the usual 224
_DINOV2_BATCH_SIZE = 32

_CLASSIFIER_WIDTHS = (32, 64)  # each stage halves the sides
_CLASSIFIER_FEATURES = 128
_CLASSIFIER_STEPS = 1400
_CLASSIFIER_BATCH_SIZE = 128
_CLASSIFIER_PEAK_RATE = 3e-3


def _build_classifier(channels: int, side: int, classes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in _CLASSIFIER_WIDTHS:
        layers += [nn.Conv2d(channels, width, 3, stride=2, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
        channels, side = width, side // 2
    hidden = nn.Linear(channels * side**2, _CLASSIFIER_FEATURES)
    return nn.Sequential(*layers, nn.Flatten(), hidden, nn.ReLU(), nn.Linear(_CLASSIFIER_FEATURES, classes))


def train_classifier(split: Split) -> nn.Sequential:
    """Return a frozen classifier of these images. All but its last layer give the features."""
    torch.manual_seed(0)
    images = to_floats(split.pixels)
    labels = torch.tensor(split.labels).long()
    channels, side = images.shape[1:3]
    classifier = _build_classifier(channels, side, classes=int(labels.max()) + 1)
    optimizer = torch.optim.AdamW(classifier.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _CLASSIFIER_PEAK_RATE, total_steps=_CLASSIFIER_STEPS)
    for rows in torch.randint(len(images), [_CLASSIFIER_STEPS, _CLASSIFIER_BATCH_SIZE]):
        nn.functional.cross_entropy(classifier(images[rows]), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return classifier.eval().requires_grad_(requires_grad=False)


@cache
def _judge(
    name: str, images: str, count: int, work: Path, device: str
) -> tuple[Callable[[np.ndarray], Tensor], Tensor]:
    """Return a function from pixels to features, and the features of `count` held-out images."""
    training, held_out = open_set(images)
    if name == "dinov2":
        extractor = Extractor(_DINOV2, torch.device(device), side=_DINOV2_SIDE)

        def extract(pixels: np.ndarray) -> Tensor:
            batches = np.array_split(pixels, math.ceil(len(pixels) / _DINOV2_BATCH_SIZE))
            return extractor.of(batches, len(pixels))

        return extract, extractor.of_stored(held_out.pixels, np.arange(count), work)
    path = work / f"classifier-{images}.pt"
    if not path.exists():
        torch.save(train_classifier(training), path)
    body = torch.load(path, weights_only=False)[:-1]
    return lambda pixels: body(to_floats(pixels)), body(to_floats(held_out.pixels[:count]))


def judge(name: str, pixels: np.ndarray, images: str, work: Path, device: str = "cpu") -> dict[str, float | None]:
    """Return one judge's scores of some samples, against the held-out images of their set."""
    extract, reference = _judge(name, images, max(len(pixels), _FEWEST_REFERENCES), work, device)
    features = extract(pixels)
    return compare(features, reference) | {"frechet_of_few": frechet_distance(features[:FEW], reference)}


def scores_of(pixels: np.ndarray, images: ImageSet, work: Path, device: str) -> dict[str, dict[str, float | None]]:
    """Return each judge's scores. Photographs need have no labels, so DINOv2 alone judges them."""
    if isinstance(images, OwnImages):
        return {"dinov2": photograph_scores.score(pixels, images.path, _DINOV2, cache=work)}
    return {name: judge(name, pixels, images, work, device) for name in JUDGES}
