"""Telling the name of a data set or a model from a path."""

import re
from pathlib import Path

TORCHVISION_DATASETS = {"cifar10": "CIFAR10", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
"""Each name that `--data` takes, with its class in torchvision."""

HUB_DATASET_PREFIX = "hf:"


def is_dataset_name(location: str) -> bool:
    """Return whether `location` names a data set to download. A folder that has such a name wins."""
    looks_like_one = location in TORCHVISION_DATASETS or location.startswith(HUB_DATASET_PREFIX)
    return looks_like_one and not Path(location).exists()


def absolute_data(location: str) -> str:
    """Return the location of some data in a form that does not depend on the working folder."""
    return location if is_dataset_name(location) else str(Path(location).absolute())


def is_hub_model(source: str) -> bool:
    """Return whether `source` is a hub's owner/name. Anything that looks like a path, even a misspelt one, is not."""
    is_local = Path(source).parent.exists() or source.startswith("results/") or source.endswith((".pt", ".safetensors"))
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)) and not is_local
