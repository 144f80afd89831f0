"""The file of `export --format safetensors`: a model's tensors, with its settings as metadata."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.toml import FORMAT_VERSION, refuse_newer
from ddpm_trainer.errors import TrainerError, first_line

EXPORT_NAME = "model.safetensors"

_METADATA_KEY = "ddpm_trainer"


def write_export(path: Path, spec: ModelSpec, weights: Mapping[str, Tensor]) -> None:
    description = json.dumps({"format_version": FORMAT_VERSION, "settings": spec.to_exported_flat()})
    tensors = {name: tensor.contiguous() for name, tensor in weights.items()}
    path.write_bytes(save(tensors, {_METADATA_KEY: description, "format": "pt"}))


def read_export(path: Path) -> tuple[Layer, dict[str, Tensor]]:
    """Return an export's settings and its weights."""
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})[_METADATA_KEY])
            refuse_newer(description["format_version"], path)
            names = file.keys()
            return Layer(description["settings"]), {name: file.get_tensor(name) for name in names}
    except KeyError:
        raise TrainerError(
            f"{path} was not written by `ddpm-trainer export`. Give a pipeline's whole folder."
        ) from None
    except (OSError, ValueError, SafetensorError) as error:
        raise TrainerError(f"Cannot read {path}: {first_line(error)}.") from error
