"""How often a class-conditional Fashion-MNIST run draws the class that is asked for, by a classifier of real images.

python -m benchmarks.class_accuracy RUN
"""

import sys

import torch
from torch import Tensor, nn

from benchmarks.race.judges import train_classifier
from benchmarks.race.sets import open_set, to_floats
from ddpm_trainer import load

PER_CLASS = 48


def accuracy(classifier: nn.Module, images: Tensor, labels: Tensor) -> float:
    return float((torch.cat([classifier(part) for part in images.split(500)]).argmax(1) == labels).float().mean())


if __name__ == "__main__":
    model, (training, held_out) = load(sys.argv[1]), open_set("fashion")
    classifier = train_classifier(training)
    print(f"real test images: {accuracy(classifier, to_floats(held_out.pixels), torch.tensor(held_out.labels)):.1%}")
    for guidance in (1.0, 2.0):
        drawn = torch.cat([model.sample(PER_CLASS, label=label, seed=label, guidance=guidance) for label in range(10)])
        score = accuracy(classifier, drawn, torch.arange(10).repeat_interleave(PER_CLASS))
        print(f"{len(drawn)} samples at guidance {guidance}: {score:.1%}")
