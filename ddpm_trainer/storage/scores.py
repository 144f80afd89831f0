"""A run's scores.json, and which weights earned it. It needs no torch."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ddpm_trainer.storage.layout import RunFiles
from ddpm_trainer.storage.migrate import migrate_scores

_ID_DIGITS = 12


def weights_id(step: int, record: Mapping[str, Any]) -> str:
    """Return a name for a checkpoint's weights, from its `run` entry. No two ways to a step take the very same time."""
    return hashlib.sha256(f"{record['id']}/{step}/{record['seconds']!r}".encode()).hexdigest()[:_ID_DIGITS]


def read_scores(files: RunFiles) -> dict[str, Any]:
    return migrate_scores(read_json(files.scores))


def are_of(scores: Mapping[str, Any], step: int, record: Mapping[str, Any]) -> bool:
    """Return whether scores are of a checkpoint. Those that name no weights are, if its run has never gone back."""
    if scores.get("step") != step:
        return False
    return scores["weights_id"] == weights_id(step, record) if scores["weights_id"] else record["origin"] is None


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a file, or an empty one if there is no such thing."""
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}
