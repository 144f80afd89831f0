"""Flags made from settings sections, so that each setting is declared and described once."""

import argparse
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from ddpm_trainer.config.section import DERIVED, Section, Values, flag
from ddpm_trainer.errors import TrainerError, did_you_mean


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TrainerError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class _Formatter(argparse.HelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(" ".join(text.split()), width, break_on_hyphens=False)


def parse(
    command: str,
    description: str | None,
    sections: Iterable[type[Section]],
    arguments: Sequence[str],
    positional: tuple[str, str] | None = None,
) -> Values:
    """Only what was typed, as text: the sections convert and check it. `positional` is a key and its help."""
    usage = f"%(prog)s {positional[0].upper() + ' ' if positional else ''}[FLAGS]"
    parser = _Parser(f"ddpm-trainer {command}", usage, description, allow_abbrev=False, formatter_class=_Formatter)
    if positional:
        parser.add_argument(positional[0], metavar=positional[0].upper(), help=positional[1])
    flags: list[str] = []
    for section in sections:
        group = parser.add_argument_group(section.__doc__)
        for key, field in section.model_fields.items():
            if DERIVED not in field.metadata and (not positional or key != positional[0]):
                unsaid = field.default is None or isinstance(field.default, bool) or "Default" in str(field.description)
                default = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
                text = f"{field.description}{'' if unsaid or default == '' else f' Default: {default}.'}"
                options: Any = _options(field.annotation) | {
                    "default": argparse.SUPPRESS,
                    "help": text.replace("%", "%%"),
                }
                flags += group.add_argument(flag(key), dest=key, **options).option_strings
    values, unknown = parser.parse_known_args(arguments)
    for word in unknown:
        name = word.partition("=")[0]
        kind = "flag" if word.startswith("-") else "argument"
        raise TrainerError(f"Unknown {kind} {name}.{did_you_mean(name, flags) or f' See `{parser.prog} --help`.'}")
    return vars(values)


def _options(annotation: Any) -> dict[str, Any]:
    kinds = list(_leaves(annotation))
    if bool in kinds:
        return {"action": argparse.BooleanOptionalAction}
    if list in kinds:
        return {"action": "append", "metavar": "TEXT"}
    choices = [str(choice) for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    plain = "N" if int in kinds and tuple not in kinds else "TEXT" if str in kinds and dict not in kinds else "X"
    return {"metavar": "|".join(choices) or plain}


def _leaves(annotation: Any) -> Iterator[Any]:
    yield annotation
    if get_origin(annotation) not in (None, Literal):
        yield get_origin(annotation)
        for argument in get_args(annotation):
            yield from _leaves(argument)
