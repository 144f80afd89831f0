"""Two unrelated sets of features: DINOv2's, and those of a small classifier that is trained on the real images."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.race.sets import Split, open_set, to_floats
from ddpm_trainer.evaluation.features import Extractor
from ddpm_trainer.evaluation.metrics import compare, frechet_distance

FEW = 50  # the peers' stock networks take too long to draw more on a CPU, so everyone is also scored at this count
_FEWEST_REFERENCES = 1000
_CLASSIFIER_STEPS = 1400


def train_classifier(split: Split) -> nn.Sequential:
    torch.manual_seed(0)
    images, labels = to_floats(split.pixels), torch.tensor(split.labels).long()
    channels, side = images.shape[1:3]
    stages = [(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((channels, 32), (32, 64))]
    head = (nn.Flatten(), nn.Linear(64 * (side // 4) ** 2, 128), nn.ReLU(), nn.Linear(128, int(labels.max()) + 1))
    classifier = nn.Sequential(*stages[0], *stages[1], *head)
    optimizer = torch.optim.AdamW(classifier.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=_CLASSIFIER_STEPS)
    for rows in torch.randint(len(images), [_CLASSIFIER_STEPS, 128]):
        nn.functional.cross_entropy(classifier(images[rows]), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return classifier.eval().requires_grad_(False)


@cache
def _judge(
    name: str, images: str, count: int, work: Path, device: str
) -> tuple[Callable[[np.ndarray], Tensor], Tensor]:
    """From pixels to features, and the features of `count` held-out images."""
    training, held_out = open_set(images)
    if name == "dinov2":
        # 112 pixels are still over three times the images' own, at a quarter of the cost of the usual 224.
        extractor = Extractor("dinov2", torch.device(device), side=112)
        reference = extractor.of_stored(held_out.pixels, np.arange(count), work)
        return lambda pixels: extractor.of(np.array_split(pixels, -(-len(pixels) // 32)), len(pixels)), reference
    path = work / f"classifier-{images}.pt"
    if not path.exists():
        torch.save(train_classifier(training), path)
    body = torch.load(path, weights_only=False)[:-1]
    return lambda pixels: body(to_floats(pixels)), body(to_floats(held_out.pixels[:count]))


def judge(name: str, pixels: np.ndarray, images: str, work: Path, device: str = "cpu") -> dict[str, float | None]:
    extract, reference = _judge(name, images, max(len(pixels), _FEWEST_REFERENCES), work, device)
    features = extract(pixels)
    return compare(features, reference) | {"frechet_of_few": frechet_distance(features[:FEW], reference)}
