"""Settings as TOML: a user's config, a recipe, or a run's config.toml."""

import tomllib
from collections.abc import Iterable
from pathlib import Path

import tomli_w

from ddpm_trainer.config.section import Values, key_for
from ddpm_trainer.core.files import atomic_write
from ddpm_trainer.core.text import decode_text
from ddpm_trainer.errors import TrainerError, did_you_mean

FORMAT_VERSION = 1
"""Of checkpoints, configs and run folders alike; see docs/format.md."""

_RECIPES = Path(__file__).parent / "recipes"


class NewerFormat(TrainerError):
    pass


def refuse_newer(version: object, path: Path) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise NewerFormat(
            f"{path} has format version {version}, and this ddpm-trainer reads up to {FORMAT_VERSION}. Upgrade it."
        )


def read_toml(path: Path) -> Values:
    """Keys may be spelt like flags, with hyphens. `format_version` is checked and left in."""
    try:
        table = _parse(decode_text(path.read_bytes()))
    except OSError as error:
        raise TrainerError(f"Cannot read {path}: {error.strerror}.") from error
    except tomllib.TOMLDecodeError as error:
        raise TrainerError(f"{path} is not valid TOML: {error}.") from error
    values = {key_for(key): value for key, value in table.items()}
    if len(values) < len(table):
        raise TrainerError(f"{path} sets one key twice, with hyphens and with underscores.")
    refuse_newer(values.get("format_version", FORMAT_VERSION), path)
    return values


def _parse(text: str) -> Values:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return tomllib.loads(text.replace("\u00a0", " "))  # text copied from a web page has no-break spaces


def read_config(path: Path) -> Values:
    return {key: value for key, value in read_toml(path).items() if key != "format_version"}


def write_config(path: Path, values: Values, notes: Iterable[str] = ()) -> None:
    table = {"format_version": FORMAT_VERSION} | {key.rstrip("_"): value for key, value in values.items()}
    text = "".join(f"# {' '.join(note.split())}\n" for note in notes) + tomli_w.dumps(table)
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _RECIPES.glob("*.toml"))


def read_recipe(name: str) -> Values:
    names = recipe_names()
    if name not in names:
        raise TrainerError(f"Unknown recipe {name!r}; there are {', '.join(names)}.{did_you_mean(name, names)}")
    return read_config(_RECIPES / f"{name}.toml")
