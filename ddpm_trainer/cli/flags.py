"""Flags made from sections, so that each setting is declared and described once."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from ddpm_trainer.cli.help import Command, full_help, is_repeated, is_switch, short_help
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.section import flag
from ddpm_trainer.config.suggestions import suggestion
from ddpm_trainer.errors import TrainerError

_HELPS = {"--help-all": full_help, "--help": short_help, "-h": short_help}


class _Parser(argparse.ArgumentParser):
    """A parser whose mistakes are one line, like all others."""

    def error(self, message: str) -> NoReturn:
        raise TrainerError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse_checked(command: Command, arguments: Sequence[str]) -> Layer:
    """Return what was typed, converted and checked."""
    return Layer.checked(parse(command, arguments), command.sections)


def parse(command: Command, arguments: Sequence[str]) -> dict[str, Any]:
    """Return only what was typed, by key and still as text. Asked for help, print it and exit."""
    for name, write_help in _HELPS.items():
        if name in arguments:
            print(write_help(command))
            raise SystemExit(0)

    parser = _Parser(command.program, allow_abbrev=False, add_help=False)
    if positional := command.positional:
        parser.add_argument(
            positional.key, metavar=positional.key.upper(), nargs="+" if positional.is_repeated else None
        )
    for key, field in command.fields().items():
        action: Any = (
            argparse.BooleanOptionalAction if is_switch(field) else "append" if is_repeated(field) else "store"
        )
        parser.add_argument(flag(key), dest=key, default=argparse.SUPPRESS, action=action)

    typed, unknown = parser.parse_known_args(arguments)
    if unknown:
        raise TrainerError(_about_unknown(unknown[0], command))
    return vars(typed)


def _about_unknown(argument: str, command: Command) -> str:
    see_help = f" See `{command.program} --help-all`."
    if argument.startswith("-"):
        name = argument.partition("=")[0]
        return f"Unknown flag {name}.{suggestion(name, command.fields(), flag) or see_help}"
    hint = f" If those are the images, write --data {argument}." if "data" in command.fields() else see_help
    return f"Unknown argument {argument}.{hint}"
