"""The file of `export --format safetensors`: a model's tensors, with its settings as metadata."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor

from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.toml import FORMAT_VERSION
from ddpm_trainer.storage.headers import EXPORT_KEY, EXPORT_NAME, read_export_settings

__all__ = ["EXPORT_NAME", "read_export", "write_export"]


def write_export(path: Path, spec: ModelSpec, weights: Mapping[str, Tensor]) -> None:
    description = json.dumps({"format_version": FORMAT_VERSION, "settings": spec.exported()})
    tensors = {name: tensor.contiguous() for name, tensor in weights.items()}
    path.write_bytes(save(tensors, {EXPORT_KEY: description, "format": "pt"}))


def read_export(path: Path) -> tuple[Layer, dict[str, Tensor]]:
    """Return an export's settings and its weights."""
    return Layer(read_export_settings(path)), load_file(path)
