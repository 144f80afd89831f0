"""Data by name. It is fetched once, and is then files like any other."""

from pathlib import Path

import numpy as np
from filelock import FileLock

from ddpm_trainer.core.files import atomic_write, make_folder
from ddpm_trainer.core.locations import HUB_DATASET_PREFIX, TORCHVISION_DATASETS
from ddpm_trainer.data.sources.listing import File, list_files
from ddpm_trainer.errors import TrainerError, first_line, import_extra


def fetch(name: str, hf_config: str | None, cache: Path, scratch: Path | None) -> list[File]:
    """Return the files of a torchvision or Hugging Face dataset, and download them if they are not here yet.

    With a `scratch` folder, a torchvision dataset that the cache lacks goes there instead.
    """
    if name.startswith(HUB_DATASET_PREFIX):
        return _from_hugging_face(name.removeprefix(HUB_DATASET_PREFIX), hf_config)
    path = cache / "downloads" / f"{name}.npz"
    if path.exists():
        return list(list_files(str(path)))
    if scratch:
        path = scratch / path.name
    make_folder(path.parent)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _from_torchvision(name, path)
    return list(list_files(str(path)))


def _from_torchvision(name: str, path: Path) -> None:
    """Download both splits of a torchvision dataset, and save them as one .npz file at `path`."""
    import torchvision

    dataset_class = getattr(torchvision.datasets, TORCHVISION_DATASETS[name])
    arrays: dict[str, object] = {}
    for split in ("train", "test"):
        try:
            dataset = dataset_class(path.parent, train=split == "train", download=True)
        except (OSError, RuntimeError) as error:
            raise TrainerError(
                f"Cannot download {name} ({first_line(error)}). If this machine is offline, give --data a folder of "
                f"its images, or copy {path.parent} from a machine that is not."
            ) from error
        arrays[f"x_{split}"] = dataset.data
        arrays[f"y_{split}"] = dataset.targets
        arrays["classes"] = dataset.classes
    with atomic_write(path) as file:
        np.savez(file, **{key: np.asarray(array) for key, array in arrays.items()})  # type: ignore[arg-type]


def _from_hugging_face(name: str, config: str | None) -> list[File]:
    """Return the Arrow files in Hugging Face's own cache, named after their splits."""
    datasets = import_extra("datasets", "datasets")
    repository, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
    try:
        splits = datasets.load_dataset(repository, config, revision=revision or None)
    except Exception as error:  # the library has a class of its own for each cause
        if isinstance(error, ValueError) and "config" in str(error).lower():
            reason = " ".join(str(error).partition("Example of usage")[0].split())
            raise TrainerError(f"Cannot load the dataset {name}; choose with --hf-config. {reason}") from error
        hint = "; is this machine offline?" if isinstance(error, OSError) else "."
        raise TrainerError(f"Cannot load the dataset {name}{hint} {first_line(error)}") from error
    files = []
    for split, dataset in splits.items():
        for index, cached in enumerate(dataset.cache_files):
            files += [file._replace(name=f"{split}/{index}.arrow") for file in list_files(cached["filename"])]
    return files
