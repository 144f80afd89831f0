"""Checkpoint files: written whole or not at all, verified when read, and unable to run code. See docs/format.md."""

import errno
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ddpm_trainer.config.toml import FORMAT_VERSION, refuse_newer
from ddpm_trainer.core.files import atomic_write
from ddpm_trainer.errors import TrainerError, first_line

Checkpoint = dict[str, Any]

_KEYS = {"step", "model", "opt", "ema", "scaler"}
_ARRAY = "__numpy_array__"
_FOLDER_ATTRIBUTE = 0x10


class DamagedCheckpoint(TrainerError):
    pass


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    plain = to_plain(checkpoint) | {"format_version": FORMAT_VERSION}
    with atomic_write(path) as file:
        torch.save(plain, file)


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        file = path.open("rb")
    except OSError as error:
        raise TrainerError(f"Cannot read {path}: {error.strerror}.") from error
    with file:
        try:
            # torch.load checks no checksums, and it reads a member that is flagged as a folder as stray memory.
            archive = zipfile.ZipFile(file)
            if archive.testzip() or any(member.external_attr & _FOLDER_ATTRIBUTE for member in archive.infolist()):
                raise ValueError("a checksum does not match")
            file.seek(0)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # the kind depends on which byte is wrong
            if getattr(error, "errno", None) in (errno.EIO, errno.ESTALE) or "can't allocate" in str(error):
                raise TrainerError(f"Cannot read {path}: {first_line(error)}.") from error  # which may pass
            reason = "it holds more than tensors and plain values" if "eights only" in str(error) else first_line(error)
            raise DamagedCheckpoint(f"{path} is damaged or not a checkpoint ({reason}).") from error
    if isinstance(checkpoint, dict):
        refuse_newer(checkpoint.get("format_version", FORMAT_VERSION), path)
    if not isinstance(checkpoint, dict) or not checkpoint.keys() >= _KEYS:
        raise DamagedCheckpoint(f"{path} is not a checkpoint: it lacks one of {', '.join(sorted(_KEYS))}.")
    return checkpoint


def to_plain(value: Any) -> Any:
    """Only what `torch.load(weights_only=True)` accepts. Anything else saves without complaint and fails at resume."""
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return {_ARRAY: value.tolist(), "dtype": value.dtype.str}
    if value is None or type(value) in (bool, int, float, complex, str, bytes, Counter, torch.dtype, torch.Size):
        return value
    if isinstance(value, Mapping):
        return {to_plain(key): to_plain(item) for key, item in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(map(to_plain, value))
    raise TrainerError(f"A state_dict holds a {type(value).__name__}; only tensors and plain values can be saved.")


def from_plain(value: Any) -> Any:
    """Bring back the NumPy arrays."""
    if type(value) is dict:
        if _ARRAY in value:
            return np.array(value[_ARRAY], value["dtype"])
        return {key: from_plain(item) for key, item in value.items()}
    return type(value)(map(from_plain, value)) if type(value) in (list, tuple) else value


def weights_of(checkpoint: Checkpoint, averaged: bool = True) -> dict[str, Tensor]:
    """The model's state, with the moving average in place of what it covers."""
    return checkpoint["model"] | (averages_of(checkpoint["ema"]) if averaged else {})


def averages_of(ema: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix("ema_model."): value for key, value in ema.items() if key.startswith("ema_model.")}


def load_weights(model: nn.Module, weights: Mapping[str, Any], source: object) -> None:
    """A strict load, with one line about a mismatch in place of pages."""
    own = model.state_dict()
    faults = [f"it lacks {key}" for key in own if key not in weights]
    faults += [f"the model has no {key}" for key in weights if key not in own]
    faults += [
        f"{key} is {list(weights[key].shape)} there and {list(tensor.shape)} here"
        for key, tensor in own.items()
        if key in weights and isinstance(tensor, Tensor) and weights[key].shape != tensor.shape
    ]
    if faults:
        more = f", and {len(faults) - 1} more" if len(faults) > 1 else ""
        raise TrainerError(f"{source} is of another model: {faults[0]}{more}.")
    model.load_state_dict(weights)
