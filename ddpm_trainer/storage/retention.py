"""Taking a run folder over: the lock, and setting aside what lies past the starting point. Nothing is destroyed."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from ddpm_trainer.core.console import say, warn
from ddpm_trainer.core.files import PARTIAL_SUFFIX, explaining_write_errors, make_folder, sync_folder
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.metrics_log import cut_after
from ddpm_trainer.storage.resume import Start
from ddpm_trainer.storage.run_folder import RunFolder
from ddpm_trainer.training.state import RunMetadata

_SECONDS_FOR_A_DYING_JOB = 6


def lock(folder: RunFolder) -> BaseFileLock:
    """The system lets go of this lock when its process ends, however it ends."""
    make_folder(folder.path)
    held = FileLock(folder.lock)
    try:
        with explaining_write_errors(folder.lock):
            try:
                held.acquire(timeout=_SECONDS_FOR_A_DYING_JOB)
            except Timeout:
                raise TrainerError(f"Another job is using {folder.path}. Stop it, or choose another --out.") from None
    except NotImplementedError:
        warn(f"The file system of {folder.path} has no locks, so take care that no other job uses it.")
    return held


def set_aside_later_work(folder: RunFolder, start: Start) -> None:
    # Unfinished files go first, as they may be what fills the disk.
    for stem in ("model-", "sample-", "preview-", "config", "base", "report"):
        for partial in folder.path.glob(f".{stem}*{PARTIAL_SUFFIX}"):
            with suppress(OSError):
                partial.unlink()
    own = start.checkpoint if not start.imported else None
    step, milestone = (own["step"], own["run"]["milestone"]) if own else (0, 0)
    # Newest first, so that a kill on the way leaves a folder that is an earlier state of the run.
    later = [folder.rolling_save, *start.damaged]
    later += [path for number, path in folder.milestones().items() if number > milestone]
    later += [path for number, path in folder.numbered("sample", "png").items() if number > milestone]
    later += [path for number, path in folder.numbered("preview", "png").items() if number > step]
    later += [] if start.own_config else [folder.config]
    later += [folder.base] if start.checkpoint is None else []
    later += [folder.guide] if own is None else []
    destination = _next_destination(folder)
    with explaining_write_errors(folder.path):
        for path in later:
            if path.exists() and (start.imported or path != start.path):
                path.rename(destination() / path.name)
        cut_after(folder.log, step, destination)
        sync_folder(folder.path)


def _next_destination(folder: RunFolder) -> Callable[[], Path]:
    """Made on first use, since most launches need none."""

    @cache
    def destination() -> Path:
        candidates = (folder.path / "set-aside" / str(number) for number in itertools.count(1))
        path = next(path for path in candidates if not path.exists())
        make_folder(path)
        say(f"Setting later files and log rows aside in {path}")
        return path

    return destination


def prune(folder: RunFolder, record: RunMetadata, keep: int, spared: float | None) -> None:
    """Call this only after a good save."""
    for number, path in folder.milestones().items():
        if record.first_own_milestone <= number <= record.milestone - keep and number != spared:
            if number == record.guide:
                path.replace(folder.guide)
            else:
                path.unlink(missing_ok=True)
