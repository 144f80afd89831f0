"""What a run folder, a checkpoint or an export holds, for `info` and for a model card. It needs no torch."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.objectives import is_auxiliary
from ddpm_trainer.config.section import FlatSettings
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.checkpoints import ema_weights_of, read_checkpoint
from ddpm_trainer.storage.exports import EXPORT_NAME, read_export_settings
from ddpm_trainer.storage.layout import RunFolder
from ddpm_trainer.storage.metrics_log import LogSearch, Row
from ddpm_trainer.storage.migrate import read_run_config
from ddpm_trainer.storage.run_folder import Loaded, find_newest
from ddpm_trainer.storage.standing import (
    Best,
    Shares,
    are_of,
    find_best,
    is_copying,
    last_before_copying,
    read_json,
    read_scores,
)

State = Literal["running", "paused", "finished", "diverged", "not saved", "checkpoint", "export", "images"]

_ROWS_AVERAGED = 100


@dataclass(frozen=True)
class Summary:
    """A field is None, or empty, where the source does not say."""

    path: Path
    state: State
    settings: FlatSettings
    images: int | None = None
    """The number that train."""
    parameters: int | None = None
    """The number that train, without those that only training needs."""
    step: int | None = None
    """The last that was taken, which may be past the last that was saved."""
    saved: Loaded | None = None
    """The checkpoint that the run goes on from, with shapes in place of its tensors."""
    loss: float | None = None
    """The mean over the last steps."""
    held_out: Row = field(default_factory=dict)
    """The row of the last milestone that was validated."""
    best: Best | None = None
    scores: dict[str, Any] = field(default_factory=dict)
    """What `evaluate` last wrote."""
    warnings: list[str] = field(default_factory=list)

    @property
    def total_steps(self) -> int | None:
        return sum(phase.get("steps", 0) for phase in self.settings.get("phases", [self.settings])) or None

    @property
    def seconds(self) -> float | None:
        """The time spent in steps, up to the checkpoint."""
        return self.saved.run.get("seconds") if self.saved else None

    @property
    def seconds_left(self) -> float | None:
        if not (self.saved and self.saved.step and self.seconds and self.total_steps):
            return None
        return max(0, self.total_steps - (self.step or 0)) * self.seconds / self.saved.step

    @property
    def copies(self) -> Shares:
        """The share of copies at each milestone that was checked."""
        return self.saved.run.get("copies", {}) if self.saved else {}

    @property
    def before_copying(self) -> Path | None:
        """The last milestone that does not copy, if the run has begun to."""
        if not (self.saved and is_copying(self.copies)):
            return None
        return last_before_copying(RunFolder(self.saved.path.parent), self.copies, self.saved.run["guide"])

    @property
    def needs_own_code(self) -> bool:
        """Whether it is of a user's own module or network, which only their program can build."""
        return not ModelSpec(Layer(self.settings)).is_built_in


def summarise(path: Path) -> Summary:
    """Return what is at a path. Nothing is written, and a run may be training there."""
    files = RunFolder(path)
    if not path.exists():
        raise TrainerError(f"There is no run folder or checkpoint at {path.absolute()}.")
    export = path if path.suffix == ".safetensors" else path / EXPORT_NAME
    if export.is_file():
        return Summary(path, "export", read_export_settings(export))
    return _of_run(files) if path.is_dir() else _of_checkpoint(Loaded(path, read_checkpoint(path, shapes_only=True)))


def _of_checkpoint(saved: Loaded) -> Summary:
    """Return a checkpoint's summary, with what the run folder around it says of that step."""
    files = RunFolder(saved.path.parent)
    summary = Summary(saved.path, "checkpoint", saved.settings, step=saved.step, saved=saved)
    summary = replace(summary, parameters=_parameters(saved))
    config = _own_config(files, [])
    if not config or config.get("fingerprint") != saved.settings.get("fingerprint"):
        return summary
    with LogSearch(files.log) as log:
        row = log.row_of(saved.step)
    scores = read_scores(files)
    return replace(
        summary,
        images=read_json(files.data_notes).get("images"),
        held_out=row if any(key.startswith("val/") for key in row) else {},
        scores=scores if are_of(scores, saved.step, saved.run) else {},
    )


def _of_run(files: RunFolder) -> Summary:
    is_running = _is_locked(files)  # first, so that a run which ends meanwhile is not taken for a paused one
    search = find_newest(files, shapes_only=True)
    divergence, warnings = search.divergence, search.reasons
    saved = None if divergence and not divergence.healthy else search.newest
    config = _own_config(files, warnings)
    if saved is None and not config:
        raise TrainerError(next(iter(warnings), f"{files.path.absolute()} holds no run: it has no checkpoint."))

    with LogSearch(files.log) as log:
        last_rows, held_out = log.last_rows(_ROWS_AVERAGED), log.last_validated()
    losses = [row["loss"] for row in last_rows if isinstance(row.get("loss"), int | float)]
    scores = read_scores(files)
    is_stale = saved and scores.get("step") == saved.step and not are_of(scores, saved.step, saved.run)
    summary = Summary(
        files.path,
        "paused" if saved else "not saved",
        (saved.settings if saved else {}) | config,
        images=read_json(files.data_notes).get("images"),
        parameters=_parameters(saved) if saved else None,
        step=max([saved.step if saved else 0, *(row["step"] for row in last_rows)]),
        saved=saved,
        loss=sum(losses) / len(losses) if losses else None,
        held_out=held_out,
        best=find_best(files, saved.run.get("best", {}), saved.run.get("guide")) if saved else None,
        scores={} if is_stale else scores,
        warnings=warnings,
    )
    if is_running or divergence:
        return replace(summary, state="running" if is_running else "diverged")
    return replace(summary, state="finished") if saved and saved.step == summary.total_steps else summary


def _is_locked(files: RunFolder) -> bool:
    """Return whether a job holds the folder. One that starts just now waits far longer than this look takes."""
    try:
        if files.lock.exists():
            with FileLock(files.lock, timeout=0):
                pass
    except (OSError, NotImplementedError) as error:  # such as in someone else's folder, where there is no telling
        return isinstance(error, Timeout)
    return False


def _own_config(files: RunFolder, warnings: list[str]) -> FlatSettings:
    try:
        config = read_run_config(files.config) if files.config.exists() else None
    except TrainerError as error:
        warnings.append(str(error))
        return {}
    return config or {}


def _parameters(saved: Loaded) -> int:
    # In a user's own module, a part with an auxiliary's name is a part like any other.
    has_auxiliaries = saved.settings.get("critic_loss") or saved.settings.get("repa_loss")
    shapes = ema_weights_of(saved.checkpoint)
    return sum(math.prod(shape) for name, shape in shapes.items() if not (has_auxiliaries and is_auxiliary(name)))
