"""Settings as TOML: a user's config, a recipe, or a run's config.toml."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path

import tomli_w

from ddpm_trainer.config.section import FlatSettings, key_for, without
from ddpm_trainer.core.console import warn
from ddpm_trainer.core.files import atomic_write
from ddpm_trainer.core.text import REPLACEMENT, UTF8, decode_text, encoding_of
from ddpm_trainer.errors import TrainerError

FORMAT_VERSION = 2
"""The version of checkpoints, configs and run folders alike; see docs/format.md."""

# Python holds the bytes of a file name that is not UTF-8 as lone surrogates, which TOML forbids. On disk, code points
# of the last private-use plane stand in for them.
_SURROGATES = range(0xD800, 0xE000)
_STAND_INS = range(0x10F000, 0x10F800)
_TO_STAND_INS = dict(zip(_SURROGATES, _STAND_INS, strict=True))
_FROM_STAND_INS = dict(zip(_STAND_INS, _SURROGATES, strict=True))

# Text copied from a web page has no-break spaces. Strings and comments are matched too, so that they keep theirs.
_KEPT_OR_NO_BREAK_SPACE = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*'|#.*)|\u00a0""")


class NewerFormat(TrainerError):
    """A file in a newer format than ours. It is not damaged, so it must not be passed over or set aside."""


def read_toml(path: Path) -> FlatSettings:
    """Return a file's settings and its `format_version`, if it has one. Keys may be spelt like flags, with hyphens."""
    try:
        table = tomllib.loads(_read_text(path))
    except OSError as error:
        raise TrainerError(f"Cannot read {path}: {error.strerror}.") from error
    except tomllib.TOMLDecodeError as error:
        raise TrainerError(f"{path} is not valid TOML: {error}.") from error
    settings = {key_for(name): value for name, value in table.items()}
    if len(settings) < len(table):
        raise TrainerError(f"{path} sets one key twice, with hyphens and with underscores.")
    return settings


def _read_text(path: Path) -> str:
    """Return a file's text for the parser. TOML is UTF-8, but PowerShell and old editors save it otherwise."""
    content = path.read_bytes()
    encoding = encoding_of(content)
    if encoding != UTF8:
        warn(f"{path} is not UTF-8, and is read as {encoding}. If that is wrong, save it as UTF-8.")
    text = decode_text(content, encoding).translate(_FROM_STAND_INS)
    if text.count(REPLACEMENT) > content.decode(encoding, errors="ignore").count(REPLACEMENT):
        line = text.count("\n", 0, text.index(REPLACEMENT)) + 1
        raise TrainerError(f"{path}, line {line}, has bytes that are not text. Mend them, and save it as UTF-8.")
    return _KEPT_OR_NO_BREAK_SPACE.sub(lambda match: match[1] or " ", text)


def read_config(path: Path) -> FlatSettings:
    """Return a file's settings alone, as they stand. A run's config.toml is read through storage/migrate.py."""
    return without(read_toml(path), "format_version")


def write_config(path: Path, settings: FlatSettings, comments: Iterable[str] = ()) -> None:
    """Write a run's config.toml, with the comments at its top."""
    table = {"format_version": FORMAT_VERSION} | {key.rstrip("_"): value for key, value in settings.items()}
    heading = "".join(f"# {' '.join(comment.split())}\n" for comment in comments)
    with atomic_write(path) as file:
        file.write((heading + tomli_w.dumps(table)).translate(_TO_STAND_INS).encode())
