"""What a checkpoint or an export says of itself, read without its tensors and without torch.

This takes milliseconds at any size of model. It does not check the tensors' checksums, as loading them does.
"""

import json
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from ddpm_trainer.config.section import FlatSettings
from ddpm_trainer.config.toml import NewerFormat
from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.storage.migrate import migrate_checkpoint, migrate_settings

EXPORT_NAME = "model.safetensors"
EXPORT_KEY = "ddpm_trainer"
"""The entry of an export's metadata that holds its settings."""

_EMA_PREFIX = "ema_model."

Shapes = dict[str, tuple[int, ...]]


class Header(NamedTuple):
    """A checkpoint without its tensors."""

    path: Path
    step: int
    settings: FlatSettings
    run: dict[str, Any]
    """The fields of `RunMetadata`. Like the settings, it is empty in another trainer's checkpoint."""
    trained: Shapes
    """The shapes of the parameters that train, by name."""


class _ShapesOnly(pickle.Unpickler):
    """Reads torch's pickle with each tensor as its shape. No name in the file is imported, so none can be run."""

    def persistent_load(self, storage: Any) -> None:
        return None

    def find_class(self, module: str, name: str) -> Any:
        if name.startswith("_rebuild_tensor"):
            return lambda storage, offset, shape, *_: tuple(shape)
        return OrderedDict if name == "OrderedDict" else lambda *_: None


def read_header(path: Path) -> Header:
    """Return a checkpoint's header. A file that has gone, as by pruning, raises FileNotFoundError."""
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            checkpoint = migrate_checkpoint(_ShapesOnly(archive.open(name)).load(), path)
            ema = checkpoint["ema"]
            trained = {key.removeprefix(_EMA_PREFIX): ema[key] for key in ema if key.startswith(_EMA_PREFIX)}
            return Header(
                path, int(checkpoint["step"]), checkpoint.get("settings", {}), checkpoint.get("run", {}), trained
            )
        except NewerFormat:
            raise
        except Exception as error:  # the kind depends on which byte is wrong
            raise TrainerError(f"{path} is damaged or not a checkpoint ({first_line(error)}).") from error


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
