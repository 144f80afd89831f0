"""How often a class-conditional Fashion-MNIST run draws the class that is asked for, by a classifier of real images.

    python -m benchmarks.class_accuracy RUN

It needs Debian's dataset-fashion-mnist.
"""

from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.common import new_parser
from benchmarks.race.judges import train_classifier
from benchmarks.race.sets import open_set, to_floats
from ddpm_trainer import load

_LABELS = range(10)
_GUIDANCES = (1.0, 2.0)
_CLASSIFIED_AT_ONCE = 500


def accuracy(classifier: nn.Module, images: Tensor, labels: Tensor) -> float:
    """Return the share of the images that the classifier gives their own label."""
    logits = torch.cat([classifier(part) for part in images.split(_CLASSIFIED_AT_ONCE)])
    return float((logits.argmax(1) == labels).float().mean())


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("run", type=Path, help="a run folder, a checkpoint or an export")
    parser.add_argument("--per-class", type=int, default=48, help="samples of each class, at each guidance")
    flags = parser.parse_args(arguments)
    model = load(flags.run)
    training, held_out = open_set("fashion")
    classifier = train_classifier(training)
    print(f"real test images: {accuracy(classifier, to_floats(held_out.pixels), torch.tensor(held_out.labels)):.1%}")

    asked_for = torch.tensor(_LABELS).repeat_interleave(flags.per_class)
    for guidance in _GUIDANCES:
        by_class = [model.sample(flags.per_class, label=label, seed=label, guidance=guidance) for label in _LABELS]
        score = accuracy(classifier, torch.cat(by_class), asked_for)
        print(f"{len(asked_for)} samples at guidance {guidance}: {score:.1%}")


if __name__ == "__main__":
    main()
