"""How often a class-conditional Fashion-MNIST run draws the class that is asked for, by a classifier of real images.

python benchmarks/class_accuracy.py RUN /usr/share/datasets/fashion-mnist
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ddpm_trainer import load

PER_CLASS = 48


def real_images(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    def read(name: str, header: int) -> Tensor:
        return torch.tensor(np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header))

    images = read(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28) / 255
    return images, read(f"{split}-labels-idx1-ubyte.gz", 8).long()


def train_classifier(images: Tensor, labels: Tensor, passes: int = 3) -> nn.Module:
    torch.manual_seed(0)
    stages = [(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((1, 32), (32, 64))]
    classifier = nn.Sequential(
        *stages[0], *stages[1], nn.Flatten(), nn.Linear(64 * 49, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    batches = [rows for _ in range(passes) for rows in torch.randperm(len(images)).split(128)]
    optimizer = torch.optim.AdamW(classifier.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=len(batches))
    for rows in batches:
        nn.functional.cross_entropy(classifier(images[rows]), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return classifier.eval().requires_grad_(False)


def accuracy(classifier: nn.Module, images: Tensor, labels: Tensor) -> float:
    return float((torch.cat([classifier(part) for part in images.split(500)]).argmax(1) == labels).float().mean())


if __name__ == "__main__":
    model, folder = load(sys.argv[1]), Path(sys.argv[2])
    classifier = train_classifier(*real_images(folder, "train"))
    print(f"real test images: {accuracy(classifier, *real_images(folder, 't10k')):.1%}")
    for guidance in (1.0, 2.0):
        drawn = torch.cat([model.sample(PER_CLASS, label=label, seed=label, guidance=guidance) for label in range(10)])
        score = accuracy(classifier, drawn, torch.arange(10).repeat_interleave(PER_CLASS))
        print(f"{len(drawn)} samples at guidance {guidance}: {score:.1%}")
