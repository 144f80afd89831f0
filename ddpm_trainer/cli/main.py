"""The entry point: pick the command, parse its flags, and turn a user's mistake into a line and an exit status."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NoReturn

from ddpm_trainer.cli.commands import COMMANDS
from ddpm_trainer.cli.help import Command, full_help, is_repeated, is_switch, short_help
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.section import flag
from ddpm_trainer.config.suggestions import suggestion
from ddpm_trainer.core.files import explaining_denied_access
from ddpm_trainer.errors import TrainerError, did_you_mean

_INTERRUPTED = 130  # 128 + SIGINT, as a shell reports it
_HELPS = {"--help-all": full_help, "--help": short_help, "-h": short_help}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    name, *rest = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in (*_HELPS, "--version"):
        print(_version() if name == "--version" else _usage())
        return 0
    try:
        if not (command := COMMANDS.get(name)):
            raise TrainerError(
                f"Unknown command {name}; there are {', '.join(COMMANDS)}.{did_you_mean(name, COMMANDS)}"
            )
        with explaining_denied_access():
            command.run(Layer.checked(parse(command, rest), command.sections))
        _close_process_group()
    except TrainerError as error:
        rank = os.environ.get("RANK", "0")
        print(f"error{f' in process {rank}' if rank != '0' else ''}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _close_process_group() -> None:
    """Close any group that a whole command has opened. After a failure it stays, since closing could wait on others."""
    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        distributed.destroy_process_group()


def _usage() -> str:
    listed = "".join(f"  {name:12}{command.summary}\n" for name, command in COMMANDS.items())
    closing = "Begin with: ddpm-trainer train --data photos\nEach command has its own --help."
    return f"usage: ddpm-trainer COMMAND [FLAGS]\n\n{listed}\n{closing}"


class _Parser(argparse.ArgumentParser):
    """A parser whose mistakes are one line, like all others."""

    def error(self, message: str) -> NoReturn:
        raise TrainerError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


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


def _version() -> str:
    try:
        return version("ddpm-trainer")
    except PackageNotFoundError:
        return "not installed"
