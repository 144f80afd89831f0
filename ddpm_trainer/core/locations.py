"""Telling the name of a data set or a model from a path."""

import re
from pathlib import Path

TORCHVISION_DATASETS = {"cifar10": "CIFAR10", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
"""Each name that `--data` takes, with its class in torchvision."""

HUB_DATASET_PREFIX = "hf:"

WEIGHTS_SUFFIXES = (".pt", ".safetensors", ".ckpt")


def is_dataset_name(location: str) -> bool:
    """Return whether `location` names a data set to download. A folder that has such a name wins."""
    looks_like_one = location in TORCHVISION_DATASETS or location.startswith(HUB_DATASET_PREFIX)
    return looks_like_one and not Path(location).exists()


def absolute_data(location: str) -> str:
    """Return the location of some data in a form that does not depend on the working folder."""
    return location if is_dataset_name(location) else str(Path(location).absolute())


def is_hub_model(source: str) -> bool:
    """Return whether `source` is a hub's owner/name[@revision]. What looks like a path, even a misspelt one, is not."""
    name, _ = split_revision(source)
    is_local = Path(name).parent.exists() or name.startswith("results/") or source.endswith(WEIGHTS_SUFFIXES)
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not is_local


def split_revision(source: str) -> tuple[str, str | None]:
    """Return the name and any revision of a hub's owner/name@revision."""
    name, _, revision = source.partition("@")
    return name, revision or None


def absolute_model(source: str) -> str:
    """Return the location of a model in a form that does not depend on the working folder."""
    return source if is_hub_model(source) else str(Path(source).absolute())


def public_name(source: str) -> str:
    """Return what an export calls a model: its name on the Hub, or else the last part of its path."""
    return source if is_hub_model(source) else Path(source).name


def is_bare_name(source: str) -> bool:
    """Return whether a stored location is all that `public_name` has left of a path."""
    return Path(source).name == source
