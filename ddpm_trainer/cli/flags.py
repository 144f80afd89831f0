"""Flags made from sections, so that each setting is declared and described once."""

import argparse
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from ddpm_trainer.config.section import DERIVED, Sections, flag
from ddpm_trainer.errors import TrainerError, did_you_mean


class Positional(NamedTuple):
    """A setting that a command takes as its first argument, and not as a flag."""

    key: str
    help: str


class _Parser(argparse.ArgumentParser):
    """A parser whose mistakes are one line, like all others."""

    def error(self, message: str) -> NoReturn:
        raise TrainerError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class _Formatter(argparse.HelpFormatter):
    """A formatter that never breaks a flag's name at its hyphens."""

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False)


def parse(
    command: str,
    description: str | None,
    sections: Sections,
    arguments: Sequence[str],
    positional: Positional | None = None,
) -> dict[str, Any]:
    """Return only what was typed, by key and still as text. `Layer.checked` converts and checks it."""
    usage = f"%(prog)s {positional.key.upper()} [FLAGS]" if positional else "%(prog)s [FLAGS]"
    parser = _Parser(f"ddpm-trainer {command}", usage, description, allow_abbrev=False, formatter_class=_Formatter)
    if positional:
        parser.add_argument(positional.key, metavar=positional.key.upper(), help=positional.help)
    known_flags: list[str] = []
    for section in sections:
        group = parser.add_argument_group(section.__doc__)
        for key, field in section.model_fields.items():
            if DERIVED in field.metadata or (positional and key == positional.key):
                continue
            form = _form(field.annotation)
            action = group.add_argument(flag(key), dest=key, default=argparse.SUPPRESS, help=_help(field), **form)
            known_flags += action.option_strings

    typed, unknown = parser.parse_known_args(arguments)
    if unknown:
        name = unknown[0].partition("=")[0]
        kind = "flag" if name.startswith("-") else "argument"
        hint = did_you_mean(name, known_flags) or f" See `{parser.prog} --help`."
        raise TrainerError(f"Unknown {kind} {name}.{hint}")
    return vars(typed)


def _help(field: FieldInfo) -> str:
    """Return a field's description, with its constant default unless that goes without saying."""
    text, default = str(field.description), field.default
    if isinstance(default, tuple):
        default = ",".join(map(str, default))
    if default not in (None, "") and not isinstance(default, bool) and "Default" not in text:
        text += f" Default: {default}."
    return text.replace("%", "%%")


def _form(annotation: Any) -> dict[str, Any]:
    """Return argparse's options for a type: a switch, a flag that may be repeated, or a value's placeholder."""
    types = list(_types_in(annotation))
    if bool in types:
        return {"action": argparse.BooleanOptionalAction}
    if list in types:
        return {"action": "append", "metavar": "TEXT"}
    if choices := [str(choice) for kind in types if get_origin(kind) is Literal for choice in get_args(kind)]:
        return {"metavar": "|".join(choices)}
    if int in types and tuple not in types:
        return {"metavar": "N"}
    return {"metavar": "TEXT" if str in types and dict not in types else "X"}


def _types_in(annotation: Any) -> Iterator[Any]:
    """Yield a type, and every type that it is made of."""
    yield annotation
    if get_origin(annotation) not in (None, Literal):
        yield get_origin(annotation)
        for argument in get_args(annotation):
            yield from _types_in(argument)
