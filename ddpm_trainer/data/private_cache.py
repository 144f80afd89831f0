"""Each user's own folder in the cache, which nobody else can enter. All that is cached lies inside it."""

import getpass
import os
import re
import shutil
import stat
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from ddpm_trainer.core.console import warn
from ddpm_trainer.core.locations import TORCHVISION_DATASETS
from ddpm_trainer.errors import TrainerError

_OF_OTHERS = stat.S_IRWXG | stat.S_IRWXO

# What may lie outside that folder, by the subfolder and the name. The rest of a --cache-dir is not ours to touch.
_STRAYS = {
    "": r"[0-9a-f]{16}-[0-9a-f]{16}(\.partial)?",
    "features": r"[0-9a-f]{32}\.npy",
    "downloads": rf"({'|'.join(TORCHVISION_DATASETS)})\.npz",
    "in-memory": r"[0-9a-f]{16}",
}
_NAMED_BY_RUNS = "in-memory"  # a run's --data may be one of these, so they cannot move


def own_folder(cache_dir: Path) -> Path:
    """Return where this user's part of a cache is, without touching the disk."""
    return cache_dir / f"user-{getpass.getuser() if sys.platform == 'win32' else os.geteuid()}"


def private_folder(cache_dir: Path) -> Path:
    """Return this user's part of a cache, ready to be written to. The mode of `cache_dir` itself stays as it is."""
    folder = own_folder(cache_dir)
    try:
        folder.mkdir(stat.S_IRWXU, parents=True)
    except OSError:
        if not folder.is_dir():
            raise
    _close(folder)
    if sys.platform != "win32" and folder.stat().st_mode & _OF_OTHERS:
        _warn_once(f"Other users can read the cache in {folder}. For private images, choose another --cache-dir.")
    _take_in_strays(cache_dir, folder)
    return folder


def check_free_space(store: Path, needed: float, remedy: str = "") -> None:
    """Refuse to write more bytes into a store than its disk has free. `remedy` is a flag that makes them fewer."""
    if needed > (free := shutil.disk_usage(store).free):
        raise TrainerError(
            f"The cache needs {needed / 1e9:.3g} GB more, and {store.parent} has {free / 1e9:.3g} GB free. "
            f"Choose another --cache-dir{remedy and f', or a smaller {remedy}'}."
        )


def _take_in_strays(cache_dir: Path, folder: Path) -> None:
    for part, pattern in _STRAYS.items():
        for path in list((cache_dir / part).glob("*")):
            if re.fullmatch(pattern, path.name) and _is_own(path):
                _close(path)
                if part != _NAMED_BY_RUNS:
                    with suppress(OSError):  # the disk is read-only, or another process was quicker
                        (folder / part).mkdir(exist_ok=True)
                        path.rename(folder / part / path.name)


def _close(path: Path) -> None:
    """Take away the rights of other users, if the path is this user's and its file system has such rights."""
    with suppress(OSError):
        if _is_own(path) and (mode := path.stat().st_mode) & _OF_OTHERS:
            path.chmod(stat.S_IMODE(mode) & ~_OF_OTHERS)


def _is_own(path: Path) -> bool:
    with suppress(OSError):
        return not path.is_symlink() and (sys.platform == "win32" or path.stat().st_uid == os.geteuid())
    return False


_warn_once = cache(warn)
