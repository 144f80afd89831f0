"""Noticing that a store's files have been written over, which would otherwise train a run on other pixels."""

import hashlib
import json
from pathlib import Path

from ddpm_trainer.core.files import atomic_write

_FILE_NAME = "checksums.json"


def write_checksums(folder: Path) -> None:
    """Note the time and the hash of each file in the folder."""
    noted = {path.name: (path.stat().st_mtime_ns, _hash_of(path)) for path in folder.iterdir()}
    with atomic_write(folder / _FILE_NAME) as file:
        file.write(json.dumps(noted).encode())


def is_as_written(folder: Path) -> bool:
    """Return whether those files are unchanged. Only one with another time is read, so this is quick at any size."""
    noted = json.loads((folder / _FILE_NAME).read_bytes())
    return all(
        (folder / name).stat().st_mtime_ns == time or _hash_of(folder / name) == digest
        for name, (time, digest) in noted.items()
    )


def _hash_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
