"""What a release promises to programs: each command's flags, and the signatures of the public names."""

import inspect
import io
import re
from contextlib import redirect_stdout, suppress

import ddpm_trainer
from ddpm_trainer.cli.main import main

COMMANDS = ("train", "sample", "check-data", "evaluate", "export", "info")


def flags_of(command):
    """Each flag in the help, with "switch", "value", or the list of its choices."""
    with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
        main([command, "--help-all"])
    flags = {}
    for flag, negation, placeholder in re.findall(r"^  (--[\w-]+)(?:, (--[\w-]+)| (\S+))", text.getvalue(), re.M):
        if negation:
            flags |= {flag: "switch", negation: "switch"}
        else:
            flags[flag] = placeholder.split("|") if "|" in placeholder else "value"
    return flags


def parameters_of(function):
    """Each parameter as its name, its kind and its default, in order."""
    return [
        f"{name} {parameter.kind.name} {'required' if parameter.default is parameter.empty else parameter.default}"
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def signatures(model):
    """The public functions and methods, and those of `model` from `load`. A property has "property"."""
    found = {"load": parameters_of(ddpm_trainer.load), "load().sample": parameters_of(model.sample)}
    found |= {name: parameters_of(getattr(ddpm_trainer, name)) for name in ("Trainer", "Diffusion", "Images")}
    for owner in (ddpm_trainer.Trainer, ddpm_trainer.Hook):
        for name, member in inspect.getmembers(owner):
            if not name.startswith("_"):
                found[f"{owner.__name__}.{name}"] = (
                    ["property"] if isinstance(member, property) else parameters_of(member)
                )
    return found
