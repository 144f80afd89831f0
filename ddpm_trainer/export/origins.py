"""Taking out of other libraries' config files their notes on where a model was loaded from."""

import json
from pathlib import Path
from typing import Any

_CONFIG_FILES = ("model_index.json", "*config.json")


def remove_origins(folder: Path) -> None:
    """Rewrite the configs under a folder without the keys that hold a path. No loader needs them."""
    for path in (path for pattern in _CONFIG_FILES for path in folder.rglob(pattern)):
        config = json.loads(path.read_bytes(), object_hook=_without_origins)
        path.write_bytes(json.dumps(config, indent=2).encode() + b"\n")


def _without_origins(table: dict[str, Any]) -> dict[str, Any]:
    def is_origin(key: str, value: object) -> bool:
        return isinstance(value, str) and key.endswith(("name_or_path", "_file"))

    return {key: value for key, value in table.items() if not is_origin(key, value)}
