"""The entry point: pick the command, and turn a user's mistake into a line and an exit status."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from types import ModuleType

from ddpm_trainer.core.files import explaining_denied_access
from ddpm_trainer.errors import TrainerError, did_you_mean

COMMANDS = {
    "train": "train a model, or resume a run",
    "sample": "make images from a run, a checkpoint or a diffusers pipeline",
    "info": "tell what a run is and how far it has come, or compare several",
    "check-data": "tell what would be read, what would be skipped, and why",
    "evaluate": "score a run, or one set of images against another",
    "export": "write a run's weights for other tools",
}
_INTERRUPTED = 130  # 128 + SIGINT, as a shell reports it
_USAGE = "usage: ddpm-trainer COMMAND [FLAGS]\n\n" + "".join(f"  {name:12}{text}\n" for name, text in COMMANDS.items())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    command, *rest = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--help-all", "--version"):
        print(
            _version()
            if command == "--version"
            else f"{_USAGE}\nBegin with: ddpm-trainer train --data photos\nEach command has its own --help."
        )
        return 0
    try:
        if command not in COMMANDS:
            raise TrainerError(
                f"Unknown command {command}; there are {', '.join(COMMANDS)}.{did_you_mean(command, COMMANDS)}"
            )
        with explaining_denied_access():
            module_of(command).run(rest)
    except TrainerError as error:
        rank = os.environ.get("RANK", "0")
        print(f"error{f' in process {rank}' if rank != '0' else ''}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def module_of(command: str) -> ModuleType:
    """Return a command's module, which has its `COMMAND` and its `run`."""
    return import_module(f"ddpm_trainer.cli.{command.replace('-', '_')}")


def _version() -> str:
    try:
        return version("ddpm-trainer")
    except PackageNotFoundError:
        return "not installed"
