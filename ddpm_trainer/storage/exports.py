"""The file of `export --format safetensors`, a model's tensors with its settings, on a disk or on the Hub."""

import json
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub import logging as hub_logging
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file, save
from torch import Tensor

from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.toml import FORMAT_VERSION
from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.storage.headers import EXPORT_KEY, EXPORT_NAME, read_export_settings

__all__ = ["EXPORT_NAME", "read_export", "write_export"]

PIPELINE_INDEX = "model_index.json"


def write_export(path: Path, spec: ModelSpec, weights: Mapping[str, Tensor]) -> None:
    description = json.dumps({"format_version": FORMAT_VERSION, "settings": spec.exported()})
    tensors = {name: tensor.contiguous() for name, tensor in weights.items()}
    path.write_bytes(save(tensors, {EXPORT_KEY: description, "format": "pt"}))


def read_export(path: Path) -> tuple[Layer, dict[str, Tensor]]:
    """Return an export's settings and its weights."""
    return Layer(read_export_settings(path)), load_file(path)


def download_export(name: str, revision: str | None) -> Path | None:
    """Return the export's file in the hub's cache, or None if the name is that of a diffusers pipeline."""
    verbosity = hub_logging.get_verbosity()
    hub_logging.set_verbosity_error()  # offline, it would print two lines for each of its tries
    try:
        try:
            hf_hub_download(name, PIPELINE_INDEX, revision=revision)
        except EntryNotFoundError:  # not there, or offline and not in the cache
            return Path(hf_hub_download(name, EXPORT_NAME, revision=revision))
    except Exception as error:  # the kind depends on the hub's version and on its HTTP client
        raise TrainerError(
            f"Cannot load {name}: there is no {Path(name).absolute()}, and from the Hub: {first_line(error)}"
        ) from error
    finally:
        hub_logging.set_verbosity(verbosity)
    return None
