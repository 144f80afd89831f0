"""Taking a run folder over: the lock, and setting aside what lies past the starting point. Nothing is destroyed."""

import itertools
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from ddpm_trainer.config.run import RunConfig
from ddpm_trainer.config.toml import write_config
from ddpm_trainer.core.console import say, warn
from ddpm_trainer.core.files import PARTIAL_SUFFIX, atomic_write, explaining_write_errors, make_folder, sync_folder
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.layout import RunFolder
from ddpm_trainer.storage.metrics_log import LogSearch, cut_after
from ddpm_trainer.storage.resume import Start
from ddpm_trainer.storage.standing import read_scores

_SECONDS_FOR_A_DYING_JOB = 6
_OUR_STEMS = ("model-", "sample-", "preview-", "config", "base", "report", "diverged")


def lock(folder: RunFolder) -> BaseFileLock:
    """Make the folder and lock it. The system lets go of this lock when its process ends, however it ends."""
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


def take_over(
    folder: RunFolder, start: Start, config: RunConfig, changes: Iterable[str], base_checkpoint: Path | None
) -> None:
    """Bring a locked folder to the state of the run at its start, with its config and a copy of its base."""
    _remove_unfinished_files(folder)  # first, as they may be what fills the disk
    _set_aside_later_work(folder, start)
    _warn_of_a_gap_in_the_log(folder, start)
    if base_checkpoint:
        with base_checkpoint.open("rb") as source, atomic_write(folder.base) as copy:
            shutil.copyfileobj(source, copy)
    write_config(folder.config, config.stored(), changes)


def _remove_unfinished_files(folder: RunFolder) -> None:
    for stem in _OUR_STEMS:
        for partial in folder.path.glob(f".{stem}*{PARTIAL_SUFFIX}"):
            with suppress(OSError):
                partial.unlink()


def _set_aside_later_work(folder: RunFolder, start: Start) -> None:
    own = start.resume if start.resume and not start.resume.imported else None
    step = own.step if own else 0
    milestone = own.milestone if own else 0

    # Newest first, so that a kill on the way leaves a folder that is an earlier state of the run.
    later = [folder.rolling_save, *start.damaged]
    if own is None or own.origin:  # otherwise it is from before the start, and may yet be needed
        later.append(folder.healthy_save)
    later += [path for number, path in folder.milestones().items() if number > milestone]
    later += [path for number, path in folder.numbered("sample", "png").items() if number > milestone]
    later += [path for number, path in folder.numbered("preview", "png").items() if number > step]
    if not start.has_own_config:
        later.append(folder.config)
    if start.resume is None:
        later.append(folder.base)
    if own is None:
        later += [folder.guide, folder.report]
    if own is None or read_scores(folder).get("step", 0) > step:
        later += [folder.copies, folder.matches, folder.scores]
    later.append(folder.divergence)  # last, since until the dead checkpoints have gone it is what marks them

    destination = _next_destination(folder)
    with explaining_write_errors(folder.path):
        for path in later:
            if path.exists() and (own is None or path != own.path):
                path.rename(destination() / path.name)
        cut_after(folder.log, step, destination)
        sync_folder(folder.path)


def _warn_of_a_gap_in_the_log(folder: RunFolder, start: Start) -> None:
    resume = start.resume
    if resume is None or resume.imported or resume.origin:
        return
    with LogSearch(folder.log) as log:
        logged = max((row["step"] for row in log.last_rows(1)), default=0)
    if logged < resume.step:
        warn(
            f"{folder.log} lacks steps {logged + 1} to {resume.step}, so its curves will have a gap. The run is whole."
        )


def _next_destination(folder: RunFolder) -> Callable[[], Path]:
    """Return a function that makes the next free set-aside/K on its first call, since most launches need none."""

    @cache
    def destination() -> Path:
        candidates = (folder.path / "set-aside" / str(number) for number in itertools.count(1))
        path = next(path for path in candidates if not path.exists())
        make_folder(path)
        say(f"Setting later files and log rows aside in {path}")
        return path

    return destination
