"""Writes that survive a kill, a power cut or a full disk."""

import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ddpm_trainer.errors import TrainerError

PARTIAL_SUFFIX = ".partial"

_WRITER_DIGITS = 8
_FILE_IN_USE = (5, 32)  # Windows' codes for "access is denied" and "used by another process"
_PAUSES = (0.1, 0.4, 1.5, 3, 5, 10, 10, 30)  # seconds, which outlast `sample` reading a large checkpoint


@contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError inside the block into a TrainerError that names `path`."""
    try:
        yield
    except TrainerError:
        raise
    except Exception as error:
        if (cause := _os_error_behind(error)) is None:
            raise
        raise TrainerError(
            f"Cannot write {path}: {cause.strerror or cause}. Earlier files are whole; "
            "mend that and run the same command again."
        ) from error


def _os_error_behind(error: Exception) -> OSError | None:
    # torch.save answers an OSError with a RuntimeError of its own, about positions in a zip file.
    cause = error.__context__ if isinstance(error, RuntimeError) else error
    if isinstance(cause, OSError):
        return cause
    # safetensors and tokenizers write from Rust, which puts the number in the message.
    number = re.search(r"\(os error ([0-9]+)\)", str(error))
    return OSError(int(number[1]), os.strerror(int(number[1]))) if number else None


@contextmanager
def explaining_denied_access() -> Iterator[None]:
    """Turn a PermissionError inside the block into a TrainerError. Even asking whether a path exists can raise one."""
    try:
        yield
    except PermissionError as error:
        if error.filename is None:
            raise
        raise TrainerError(f"Cannot reach {error.filename}: {error.strerror}.") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is complete and on the disk, or not at all."""
    writer = uuid.uuid4().hex[:_WRITER_DIGITS]  # two jobs may write one file at once, as in a shared cache
    partial = path.with_name(f".{path.name}.{writer}{PARTIAL_SUFFIX}")
    try:
        with explaining_write_errors(path):
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            replace(partial, path)
            sync_folder(path.parent)
    finally:
        with suppress(OSError):
            partial.unlink()


def replace(source: Path, target: Path) -> None:
    """Rename a file over another."""
    _once_not_in_use(lambda: source.replace(target))


def remove(path: Path) -> None:
    """Delete a file, if it is there."""
    _once_not_in_use(lambda: path.unlink(missing_ok=True))


def _once_not_in_use(change: Callable[[], object]) -> None:
    """Change a file, waiting up to a minute while another process has it open. Only Windows minds that."""
    for pause in _PAUSES:
        try:
            change()
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _FILE_IN_USE:
                raise
        time.sleep(pause)
    change()


def give_second_name(path: Path, name: Path) -> None:
    """Keep a file's content under `name` too, without copying it. Where there are no hard links, the file is moved."""
    if not path.exists():
        return
    remove(name)
    try:
        name.hardlink_to(path)
    except OSError:
        replace(path, name)


def sync_folder(folder: Path) -> None:
    """Make renames in `folder` durable. Windows and some network file systems cannot, and need not be asked."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Create `folder` and its parents if they are missing, or raise a TrainerError."""
    with explaining_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
