"""Finding where a launch begins: the checkpoint, and the stored settings. Nothing here writes."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from ddpm_trainer.config.launch import LaunchOptions
from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.run import SavedSettings
from ddpm_trainer.config.section import DERIVED, FIXED, TRANSIENT, Sections, fields_of, select
from ddpm_trainer.config.toml import NewerFormat
from ddpm_trainer.errors import TrainerError, some_of
from ddpm_trainer.storage.checkpoints import Checkpoint, from_plain, is_foreign, settings_of
from ddpm_trainer.storage.layout import RunFolder, refuse_run_folder_in_data
from ddpm_trainer.storage.lucidrains import adopt
from ddpm_trainer.storage.migrate import read_run_config
from ddpm_trainer.storage.run_folder import Loaded, find_newest, open_checkpoint
from ddpm_trainer.storage.standing import STEERING_KEYS, Divergence

Listing = list[tuple[str, int]]
"""The names of a folder's checkpoints, with their times."""

_MOST_KEYS_SHOWN = 5
_PLACES_OF_DATA = (
    "data",
    "val_data",
    "condition_data",
    "val_condition_data",
    "metadata",
    "more_condition_data",
    "mask_data",
)


class ResumePoint:
    """The checkpoint that a launch goes on from."""

    def __init__(self, loaded: Loaded, origin: str | None = None, *, imported: bool = False) -> None:
        path, checkpoint = loaded
        foreign = is_foreign(checkpoint)
        self._checkpoint = adopt(checkpoint, path) if foreign else checkpoint
        self.path = path
        self.origin = origin
        """The --resume request that led here, if this launch goes back."""
        self.imported = imported
        """Whether the checkpoint is from outside of the run folder."""
        self.step: int = checkpoint["step"]
        self.milestone: int = self._checkpoint["run"]["milestone"]
        self.seconds: float = self._checkpoint["run"]["seconds"]
        self.settings = SavedSettings(settings_of(self._checkpoint), path, self.step, foreign)
        self.images: dict[str, Tensor] = self._checkpoint["images"]
        """What the run remembers of its images. See data/manifest.py."""
        self.loader_states: list[Any] | None = from_plain(checkpoint.get("loader"))
        self.last_healthy: dict[str, Any] | None = checkpoint.get("last_healthy")

    def __getstate__(self) -> dict[str, Any]:
        """Return what is sent to the other processes. Only the main one keeps an EMA."""
        return vars(self) | {"_checkpoint": self._checkpoint | {"ema": None}}

    def take_checkpoint(self) -> Checkpoint:
        """Return the whole checkpoint, once. It is three times the model's size, and must not outlive its loading."""
        checkpoint = self._checkpoint
        del self._checkpoint
        return checkpoint


@dataclass
class Start:
    """Where a launch begins, and what it has seen in the folder."""

    listing: Listing
    """To tell later if another job has saved since."""
    damaged: list[Path]
    resume: ResumePoint | None = None
    """None for a new run."""
    stored: Layer = field(default_factory=Layer)
    """The settings that lie under those of this launch."""
    has_own_config: bool = False
    """Whether the folder's config.toml is this run's, and not a stray file to set aside."""
    warnings: list[str] = field(default_factory=list)


def list_checkpoints(folder: RunFolder) -> Listing:
    return sorted((path.name, path.lstat().st_mtime_ns) for path in folder.path.glob("model-*.pt"))


def find_start(folder: RunFolder, options: Layers) -> Start:
    """Return the start at the folder's newest good checkpoint, or at the one that --resume names."""
    if folder.path.exists() and not folder.path.is_dir():
        raise TrainerError(f"The run folder {folder.path} is a file. Choose another --out.")
    listing = list_checkpoints(folder)
    search = find_newest(folder)
    start = Start(listing, list(search.damaged))
    if request := options.section(LaunchOptions).resume:
        start.resume = _go_back(request, folder, search.newest, options.merged_given, start)
    elif search.divergence and search.divergence.healthy is None:
        start.warnings.append(f"{search.reasons[-1]} It had no healthy checkpoint, so it starts anew.")
    elif search.newest:
        start.resume = ResumePoint(search.newest)
    elif search.damaged:
        reason = next(iter(search.damaged.values()))
        raise TrainerError(f"{reason} No good checkpoint is left; use a new --out to start again.")

    if start.resume:
        start.warnings += [f"{reason} Going on from {start.resume.path.name}." for reason in search.reasons]
        start.stored = Layer(select(start.resume.settings.layer.flat, *options.sections))
    if start.resume is None or not start.resume.imported:
        _inherit_config(start, folder, options, search.divergence)
    if not start.has_own_config:
        refuse_run_folder_in_data(folder, options.over(start.stored).merged)
    return start


def _inherit_config(start: Start, folder: RunFolder, options: Layers, divergence: Divergence | None) -> None:
    """Lay the folder's config.toml over the checkpoint's settings, as far as this launch is to inherit it."""
    config = read_own_config(folder.config, options.sections, start.warnings)
    if config is None:
        return
    start.has_own_config = True
    saved = start.stored
    if start.resume:
        start.stored = without_the_cause(completed(config, saved, options.sections, start.warnings), divergence, saved)
    elif relies_on_config(options, config):
        start.stored = without_the_cause(config, divergence, saved)
        start.warnings.append(f"There is no checkpoint to go on from, so this new run inherits {folder.config}.")


def _go_back(request: str, folder: RunFolder, newest: Loaded | None, given: Layer, start: Start) -> ResumePoint:
    """Return the point that --resume asks for, unless the newest checkpoint has already come from there."""
    is_number = request.isdecimal()
    path = folder.milestone(int(request)) if is_number else Path(request)
    if request in ("last", "latest") or path.resolve() == folder.path.resolve():
        return ResumePoint(newest or open_checkpoint(folder.path)[0])

    # Going back with other values of these is a new request, where the same command again is a requeued job.
    steering = {key: given.flat[key] for key in STEERING_KEYS if key in given.flat}
    origin = json.dumps([request if is_number else str(path.resolve()), steering], sort_keys=True)
    if newest and newest.run.get("origin") == origin:
        start.warnings.append(f"This run has already gone back to {path}, so it goes on from its newest save.")
        return ResumePoint(newest)

    is_own = path.parent.resolve() == folder.path.resolve() and path.name in dict(start.listing)
    if is_number and not is_own:
        numbers = ", ".join(map(str, sorted(folder.milestones()))) or "none"
        raise TrainerError(f"There is no milestone {request} in {folder.path}; it has {numbers}.")
    loaded, warnings = open_checkpoint(folder.path / path.name if is_own else path)
    start.warnings += warnings
    return ResumePoint(loaded, origin, imported=not is_own)


def read_own_config(path: Path, sections: Sections, warnings: list[str]) -> Layer | None:
    """Return the settings in a config.toml, if a run wrote it and it can be read."""
    if not path.exists():
        return None
    try:
        config = read_run_config(path)
        return None if config is None else Layer.checked(select(config, *sections), sections, str(path))
    except NewerFormat:
        raise
    except TrainerError as error:
        warnings.append(f"{error} It is set aside.")
        return None


def completed(config: Layer, saved: Layer, sections: Sections, warnings: list[str]) -> Layer:
    """Return a config with the checkpoint's settings for any that it has lost, as by being cut short."""
    merged = Layers(sections, given=(config,), stored=saved).merged
    fields = fields_of(sections)
    if lost := [key for key in merged.flat if key not in config.flat and DERIVED not in fields[key].metadata]:
        warnings.append(f"config.toml lacks {some_of(lost, _MOST_KEYS_SHOWN)}; the checkpoint's values hold.")
    return merged


def without_the_cause(config: Layer, divergence: Divergence | None, saved: Layer) -> Layer:
    """Return a config with the checkpoint's values in place of those that the run has diverged with."""
    steering = divergence.steering if divergence else {}
    return config.with_values_of(saved, [key for key, value in steering.items() if config.flat.get(key) == value])


def relies_on_config(options: Layers, config: Layer) -> bool:
    """Return whether a command for a folder without a checkpoint leaves it to the config to say what the run is.

    It does if it gives no setting, or leaves out the data and contradicts nothing. Any other is whole by itself, and
    must give the run that it would give in an empty folder.
    """
    given, fields = options.merged_given.flat, fields_of(options.sections)
    gives_only_the_folder = "out" in given and all(TRANSIENT in fields[key].metadata for key in given)
    leaves_out_the_data = "data" in config.flat and "data" not in given
    defining = [key for key in given if FIXED in fields[key].metadata or key == "from_"]
    agrees = all(given[key] == config.flat.get(key) for key in defining)
    return gives_only_the_folder or (leaves_out_the_data and agrees)


def with_latest_places(saved: Layer, config_path: Path) -> Layer:
    """Return a checkpoint's settings with the places where its run's last launch found the same data."""
    with suppress(TrainerError):
        config = read_run_config(config_path) or {}
        if config.get("fingerprint") == saved.flat.get("fingerprint"):
            return saved.with_values_of(Layer(config), _PLACES_OF_DATA)
    return saved
