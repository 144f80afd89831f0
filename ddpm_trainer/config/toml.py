"""Settings as TOML: a user's config, a recipe, or a run's config.toml."""

import tomllib
from collections.abc import Iterable
from pathlib import Path

import tomli_w

from ddpm_trainer.config.flat import FlatSettings, without
from ddpm_trainer.config.section import key_for
from ddpm_trainer.core.files import atomic_write
from ddpm_trainer.core.text import decode_text
from ddpm_trainer.errors import TrainerError, did_you_mean

FORMAT_VERSION = 1
"""The version of checkpoints, configs and run folders alike; see docs/format.md."""

_RECIPES = Path(__file__).parent / "recipes"


class NewerFormat(TrainerError):
    """A file from a later release. It is not damaged, so it must not be passed over or set aside."""


def refuse_newer(version: object, path: Path) -> None:
    """Raise unless this release can read that format version."""
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise NewerFormat(
            f"{path} has format version {version}, and this ddpm-trainer reads up to {FORMAT_VERSION}. Upgrade it."
        )


def read_toml(path: Path) -> FlatSettings:
    """Return a file's settings and its `format_version`, if it has one. Keys may be spelt like flags, with hyphens."""
    try:
        table = _parse(decode_text(path.read_bytes()))
    except OSError as error:
        raise TrainerError(f"Cannot read {path}: {error.strerror}.") from error
    except tomllib.TOMLDecodeError as error:
        raise TrainerError(f"{path} is not valid TOML: {error}.") from error
    settings = {key_for(name): value for name, value in table.items()}
    if len(settings) < len(table):
        raise TrainerError(f"{path} sets one key twice, with hyphens and with underscores.")
    refuse_newer(settings.get("format_version", FORMAT_VERSION), path)
    return settings


def _parse(text: str) -> FlatSettings:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return tomllib.loads(text.replace("\u00a0", " "))  # text copied from a web page has no-break spaces


def read_config(path: Path) -> FlatSettings:
    """Return a file's settings alone."""
    return without(read_toml(path), "format_version")


def write_config(path: Path, settings: FlatSettings, comments: Iterable[str] = ()) -> None:
    """Write a run's config.toml, with the comments at its top."""
    table = {"format_version": FORMAT_VERSION} | {key.rstrip("_"): value for key, value in settings.items()}
    heading = "".join(f"# {' '.join(comment.split())}\n" for comment in comments)
    with atomic_write(path) as file:
        file.write((heading + tomli_w.dumps(table)).encode(errors="backslashreplace"))


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _RECIPES.glob("*.toml"))


def read_recipe(name: str) -> FlatSettings:
    """Return the settings of a bundled recipe."""
    names = recipe_names()
    if name not in names:
        raise TrainerError(f"Unknown recipe {name!r}; there are {', '.join(names)}.{did_you_mean(name, names)}")
    return read_config(_RECIPES / f"{name}.toml")
