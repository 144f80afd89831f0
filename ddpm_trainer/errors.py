"""Failures that the user can mend, which the command line prints without a traceback."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from importlib import import_module
from typing import Any

_LEAST_SIMILARITY = 0.6  # by difflib, from 0 to 1
_LONGEST_QUOTE = 300  # characters


class TrainerError(Exception):
    """A problem with the settings, the data or the machine. The message names the cause and the way forward."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the nearest choice, with a space before it, or "" if none is near."""
    nearest = get_close_matches(word, list(choices), n=1, cutoff=_LEAST_SIMILARITY)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def some_of(names: Sequence[str], most: int = 12, separator: str = ", ") -> str:
    """Return the first few names, for a sentence."""
    return separator.join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def first_line(error: BaseException) -> str:
    """Return another library's error, cut down to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:_LONGEST_QUOTE] if lines else type(error).__name__


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise TrainerError(
            f"{error.name} is not installed. It comes with the extra {extra}: in the ddpm-trainer checkout, run "
            f"pip install '.[{extra}]', or add [{extra}] to the wheel or the name that you installed."
        ) from error
