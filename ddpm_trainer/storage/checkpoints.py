"""Checkpoint files: written whole or not at all, verified when read, and unable to run code. See docs/format.md.

torch is imported only where tensors are handled, so that `info` does not wait for it.
"""

import errno
import pickle
import uuid
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

import numpy as np

from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.toml import FORMAT_VERSION
from ddpm_trainer.core.files import atomic_write
from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.storage.migrate import migrate_checkpoint

if TYPE_CHECKING:
    from torch import Tensor, nn

T = TypeVar("T")

Checkpoint = dict[str, Any]
"""A checkpoint's entries, as docs/format.md lists them."""

_REQUIRED_KEYS = {"step", "model", "opt", "ema", "scaler"}
_ARRAY = "__numpy_array__"
_EMA_PREFIX = "ema_model."
_FOLDER_ATTRIBUTE = 0x10  # of a member of a zip file
_TRIES_BESIDE_PRUNING = 10


class DamagedCheckpoint(TrainerError):
    """A file that will never load, so that an earlier checkpoint may take its place."""


class MissingCheckpoint(TrainerError):
    """A file that is not there. If it was a moment ago, a live run has pruned or replaced it."""


def despite_pruning(list_and_read: Callable[[], T]) -> T:
    """Do work that lists a run's checkpoints and then reads them, again if one goes missing in between."""
    for _ in range(_TRIES_BESIDE_PRUNING - 1):
        with suppress(MissingCheckpoint):
            return list_and_read()
    return list_and_read()


def new_run_id() -> str:
    return uuid.uuid4().hex[:12]


@dataclass
class RunMetadata:
    """What a run remembers besides its tensors: a checkpoint's `run` entry."""

    id: str = field(default_factory=new_run_id)
    """The run's name in Weights & Biases."""
    milestone: int = 0
    """The number of the latest milestone."""
    first_own_milestone: int = 1
    """Earlier ones were written elsewhere or by another trainer, and are never pruned."""
    best: dict[str, list[float]] = field(default_factory=dict)
    """For each held-out measure, its value at the best milestone, and that milestone's number."""
    guide: int = 0
    """The early milestone that outlives --keep, or 0."""
    origin: str | None = None
    """The --resume request that this line of checkpoints has already carried out."""
    seconds: float = 0.0
    """The time spent in steps."""
    skipped: int = 0
    """The number of updates that were skipped as not finite."""
    streak: int = 0
    """How many of those came in a row, up to now."""
    changes: list[str] = field(default_factory=list)
    """A line for each setting that was changed on resume."""
    copies: dict[int, float] = field(default_factory=dict)
    """For each milestone that was checked, the share of its samples that copy a training image."""
    bases_searched: bool = False
    """Whether the last of those checks had the images of every run that this one was fine-tuned from."""
    held_out: str | None = None
    """The fingerprint of the held-out images, if it is known."""
    held_out_since: int = 0
    """The step after which they last changed. Measures from before it cannot be compared with later ones."""

    def begin_in_new_folder(self) -> None:
        """Forget the earlier milestones, which stay in the folder that the checkpoint came from."""
        self.id = new_run_id()
        self.first_own_milestone = self.milestone + 1
        self.best = {}
        self.guide = 0


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    import torch

    plain = to_plain(checkpoint) | {"format_version": FORMAT_VERSION}
    with atomic_write(path) as file:
        torch.save(plain, file)


def read_checkpoint(path: Path, *, shapes_only: bool = False) -> Checkpoint:
    """Return a verified checkpoint in today's format, with its tensors on the CPU.

    With `shapes_only`, each tensor is its shape, and is not verified. That takes milliseconds at any size of model.
    """
    try:
        file = path.open("rb")
    except OSError as error:
        kind = MissingCheckpoint if isinstance(error, FileNotFoundError) and not path.is_symlink() else TrainerError
        raise kind(f"Cannot read {path}: {error.strerror}.") from error
    with file:
        try:
            checkpoint = _load_shapes(file) if shapes_only else _load_verified(file)
        except MemoryError:
            raise
        except Exception as error:  # the kind depends on which byte is wrong
            raise _explain(error, path) from error
    if isinstance(checkpoint, dict):
        checkpoint = migrate_checkpoint(checkpoint, path)
    if not isinstance(checkpoint, dict) or not checkpoint.keys() >= _REQUIRED_KEYS:
        raise DamagedCheckpoint(f"{path} is not a checkpoint: it lacks one of {', '.join(sorted(_REQUIRED_KEYS))}.")
    return checkpoint


def _load_verified(file: IO[bytes]) -> Any:
    import torch

    # torch.load checks no checksums, and it reads a member that is flagged as a folder as stray memory.
    archive = zipfile.ZipFile(file)
    if archive.testzip() or any(member.external_attr & _FOLDER_ATTRIBUTE for member in archive.infolist()):
        raise ValueError("a checksum does not match")
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def _load_shapes(file: IO[bytes]) -> Any:
    archive = zipfile.ZipFile(file)
    (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
    return _ShapesOnly(archive.open(name)).load()


class _ShapesOnly(pickle.Unpickler):
    """Reads torch's pickle with each tensor as its shape. No name in the file is imported, so none can be run."""

    def persistent_load(self, storage: Any) -> None:
        return None

    def find_class(self, module: str, name: str) -> Any:
        if name.startswith("_rebuild_tensor"):
            return lambda storage, offset, shape, *_: tuple(shape)
        return OrderedDict if name == "OrderedDict" else lambda *_: None


def _explain(error: Exception, path: Path) -> TrainerError:
    """Return the error to raise for a failed load. Trouble with the machine may pass, and is not damage."""
    if getattr(error, "errno", None) in (errno.EIO, errno.ESTALE) or "can't allocate" in str(error):
        return TrainerError(f"Cannot read {path}: {first_line(error)}.")
    reason = "it holds more than tensors and plain values" if "eights only" in str(error) else first_line(error)
    return DamagedCheckpoint(f"{path} is damaged or not a checkpoint ({reason}).")


def is_foreign(checkpoint: Checkpoint) -> bool:
    """Return whether denoising-diffusion-pytorch wrote the checkpoint."""
    return "format_version" not in checkpoint


def settings_of(checkpoint: Checkpoint) -> Layer:
    """Return a checkpoint's settings. Another trainer's has none."""
    return Layer(checkpoint.get("settings", {}))


def to_plain(value: Any) -> Any:
    """Return a value in the types that `torch.load(weights_only=True)` accepts, or raise.

    Anything else would save without complaint and fail at resume.
    """
    import torch

    if isinstance(value, torch.Tensor):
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
    """Return a loaded value with its NumPy arrays restored."""
    if type(value) is dict:
        if _ARRAY in value:
            return np.array(value[_ARRAY], value["dtype"])
        return {key: from_plain(item) for key, item in value.items()}
    return type(value)(map(from_plain, value)) if type(value) in (list, tuple) else value


def weights_of(checkpoint: Checkpoint, *, ema: bool) -> dict[str, "Tensor"]:
    """Return the model's state: the live one, or with the EMA in place of the tensors that it covers."""
    return checkpoint["model"] | (ema_weights_of(checkpoint) if ema else {})


def ema_weights_of(checkpoint: Checkpoint) -> dict[str, "Tensor"]:
    """Return the EMA of each trainable tensor, under the model's name for it."""
    state = checkpoint["ema"]
    return {key.removeprefix(_EMA_PREFIX): tensor for key, tensor in state.items() if key.startswith(_EMA_PREFIX)}


def load_weights(model: "nn.Module", weights: Mapping[str, Any], source: object) -> None:
    """Load a model's whole state, with one line about a mismatch in place of torch's pages."""
    own = model.state_dict()
    faults = [f"it lacks {key}" for key in own if key not in weights]
    faults += [f"the model has no {key}" for key in weights if key not in own]
    faults += [
        f"{key} is {list(weights[key].shape)} there and {list(tensor.shape)} here"
        for key, tensor in own.items()
        if key in weights and hasattr(tensor, "shape") and weights[key].shape != tensor.shape
    ]
    if faults:
        more = f", and {len(faults) - 1} more" if len(faults) > 1 else ""
        raise TrainerError(f"{source} is of another model: {faults[0]}{more}.")
    model.load_state_dict(weights)
