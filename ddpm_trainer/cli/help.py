"""The two helps of a command: one screen of examples and everyday flags, and every flag."""

import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.recipe import RecipeOptions, recipe_names, values_of
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.config.section import DERIVED, FlatSettings, PathText, Sections, flag

_WIDTH = 80
_FLAG_COLUMN = 26

_PLACEHOLDERS = {
    "SIZE": "image_size",
    "DIR": "out cache_dir dump",
    "FILE": "config metadata image mask sheet gif html",
    "MODEL": "from_ base_config vae guide loss_network features",
    "NAME": "recipe hf_config image_column label_column caption_column text_encoding class_ license",
    "PROJECT": "wandb",
    "COLOUR": "background",
    "N_OR_FILE": "resume",
    "SEED": "seed interpolate_to",
    "PIXELS": "shift width height",
    "OCTAVES": "loss_zoom",
    "SECONDS": "timeout",
    "RATE": "lr critic_lr",
    "NORM": "clip_grad",
    "SHARE": "held_out dropout condition_dropout strength eta",
    "WEIGHT": "feature_loss critic_loss repa_loss guidance internal_guidance autoguidance",
    "SIGMA": "final_noise mixture_until",
    "FACTOR": "noise_shift max_loss_rise loss_scale",
    "KIND": "condition",
    "P_OR_auto": "augment",
    "B1,B2": "betas",
    "BLACK,WHITE": "value_range",
    "LOW,HIGH": "guidance_interval",
    "NAME=RATE,...": "group_lr",
}
"""The settings whose values are not best named by their type, or by the last word of their own name."""


class Positional(NamedTuple):
    """A setting that a command takes as its first argument, and not as a flag."""

    key: str
    help: str
    is_repeated: bool = False


@dataclass(frozen=True)
class Command:
    """What a command takes, and what its help says."""

    name: str
    summary: str
    """Its line in the list of commands."""
    run: Callable[[Layer], None]
    """Takes the checked flags. Its docstring is the command's description."""
    sections: Sections
    examples: tuple[str, ...]
    """What follows the command's name."""
    everyday: Mapping[str, str]
    """The keys of the flags in the short help, each with what fits beside it."""
    positional: Positional | None = None
    left_out: tuple[str, ...] = ()
    """The keys in its sections that it has no use for."""

    @property
    def program(self) -> str:
        return f"ddpm-trainer {self.name}"

    def flags(self) -> dict[str, dict[str, FieldInfo]]:
        """Return the settings that are flags by their keys, under the heading of each section."""
        not_flags = (*self.left_out, self.positional and self.positional.key)
        by_heading = {
            str(section.__doc__): {
                key: field
                for key, field in section.model_fields.items()
                if DERIVED not in field.metadata and key not in not_flags
            }
            for section in self.sections
        }
        return {heading: fields for heading, fields in by_heading.items() if fields}

    def fields(self) -> dict[str, FieldInfo]:
        return {key: field for fields in self.flags().values() for key, field in fields.items()}


def short_help(command: Command) -> str:
    fields = command.fields()
    lines = [*_opening(command), "", "Everyday flags:"]
    for key, text in command.everyday.items():
        value = placeholder(key, fields[key])
        lines += _entry(f"{flag(key)} {'NAME' if '|' in value else value}", text)
    return "\n".join([*lines, *_entry("--help-all", "Every flag, with its default.")])


def full_help(command: Command) -> str:
    lines = _opening(command)
    for heading, fields in command.flags().items():
        lines += ["", f"{heading}:"]
        for key, field in fields.items():
            lines += _entry(form(key, field), meaning(command, key))
    return "\n".join(lines)


def form(key: str, field: FieldInfo) -> str:
    """Return a flag as it is typed: with a placeholder for its value, or if it is a switch with its negation."""
    return f"{flag(key)}, {flag(f'no_{key}')}" if is_switch(field) else f"{flag(key)} {placeholder(key, field)}"


def meaning(command: Command, key: str) -> str:
    """Return a setting's description, with its default unless it names one itself or that goes without saying."""
    field = command.fields()[key]
    text, default = " ".join(str(field.description).split()), field.default
    if "Default" in text:
        return text
    if isinstance(default, tuple):
        default = ",".join(map(str, default))
    if default is True:
        default = "on"
    if RecipeOptions in command.sections:
        if any(is_set := [key in values for values in _all_recipes()]):
            constant = "off" if default is False else default  # a constant of 0 may yet give way to a formula
            default = f"the recipe's, or else {constant}" if constant and not all(is_set) else "the recipe's"
    elif key in SamplingOptions.model_fields:
        default = "the model's own"
    return text if default in (None, "") or default is False else f"{text} Default: {default}."


@cache
def _all_recipes() -> list[FlatSettings]:
    return [values_of(name, on_cpu=on_cpu) for name in recipe_names() for on_cpu in (True, False)]


def placeholder(key: str, field: FieldInfo) -> str:
    """Return the word that stands for a flag's value, or its choices. A switch has none."""
    types = list(_types_in(field.annotation))
    if is_switch(field):
        return ""
    if named := [word for word, keys in _PLACEHOLDERS.items() if key in keys.split()]:
        return named[0]
    choices = [str(choice) for kind in types if get_origin(kind) is Literal for choice in get_args(kind)]
    if choices := choices + ["FILE.py:CLASS"] * (key == "network"):
        return "|".join(choices)
    if PathText in types:
        return "PATH"
    if tuple in types:
        return "N,N,..." if int in types else "NAME,..."
    if int in types:
        return "N"
    return "TEXT" if str in types else key.rpartition("_")[2].upper()


def is_switch(field: FieldInfo) -> bool:
    return bool in _types_in(field.annotation)


def is_repeated(field: FieldInfo) -> bool:
    return list in _types_in(field.annotation)


def _opening(command: Command) -> list[str]:
    """Return the usage, the description, the examples and any positional argument."""
    positional = command.positional
    argument = f" {positional.key.upper()}{'...' * positional.is_repeated}" if positional else ""
    lines = [f"usage: {command.program}{argument} [FLAGS]", ""]
    lines += textwrap.wrap(" ".join(str(command.run.__doc__).split()), _WIDTH, break_on_hyphens=False)
    lines += ["", "Examples:", *(f"  {command.program} {example}".rstrip() for example in command.examples)]
    return [*lines, "", *_entry(positional.key.upper(), positional.help)] if positional else lines


def _entry(name: str, text: str) -> list[str]:
    """Return a name with its text beside it, or below it if the name is long. No flag is broken at its hyphens."""
    name, indent = f"  {name}".rstrip(), " " * _FLAG_COLUMN
    first, *rest = textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
    return [name + first[len(name) :], *rest] if len(name) + 2 <= _FLAG_COLUMN else [name, first, *rest]


def _types_in(annotation: Any) -> Iterator[Any]:
    """Yield a type, and every type that it is made of."""
    yield annotation
    if get_origin(annotation) not in (None, Literal):
        yield get_origin(annotation)
        for argument in get_args(annotation):
            yield from _types_in(argument)
