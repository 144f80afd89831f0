"""The file of `export --format safetensors`: a model's tensors, and its settings, which need no torch to read."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.section import FlatSettings
from ddpm_trainer.config.toml import FORMAT_VERSION
from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.storage.migrate import migrate_settings

EXPORT_NAME = "model.safetensors"
EXPORT_KEY = "ddpm_trainer"
"""The entry of an export's metadata that holds its settings."""


def write_export(path: Path, spec: ModelSpec, weights: Mapping[str, Any]) -> None:
    from safetensors.torch import save

    description = json.dumps({"format_version": FORMAT_VERSION, "settings": spec.exported()})
    # Each is copied, since the format refuses tensors that share memory, as the tied weights of a user's network do.
    tensors = {name: tensor.contiguous().clone() for name, tensor in weights.items()}
    path.write_bytes(save(tensors, {EXPORT_KEY: description, "format": "pt"}))


def read_export(path: Path) -> tuple[Layer, dict[str, Any]]:
    """Return an export's settings and its weights."""
    from safetensors.torch import load_file

    return Layer(read_export_settings(path)), load_file(path)


def read_export_settings(path: Path) -> FlatSettings:
    try:
        with safe_open(path, "numpy") as file:
            description = json.loads((file.metadata() or {})[EXPORT_KEY])
        return migrate_settings(description["settings"], description["format_version"], path)
    except KeyError:
        raise TrainerError(
            f"{path} was not written by `ddpm-trainer export`. Give a pipeline's whole folder."
        ) from None
    except (OSError, ValueError, SafetensorError) as error:
        raise TrainerError(f"Cannot read {path}: {first_line(error)}.") from error
