"""Typed settings in layers: the stored run < a recipe < a config file < flags.

Each component declares a `Section`. Their keys share one flat namespace, which is also the flags' and config.toml's.
Marks in a field's annotation say how it behaves between layers and between launches.
"""

import keyword
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from ddpm_trainer.errors import TrainerError, did_you_mean

Values = dict[str, Any]


class Mark(Enum):
    FIXED = auto()
    """Defines the run: a change is refused on resume."""
    TRANSIENT = auto()
    """Concerns one launch, and is never stored."""
    DERIVED = auto()
    """Stored, but not a flag: the program works it out, or only a config file can say it."""


FIXED, TRANSIENT, DERIVED = Mark.FIXED, Mark.TRANSIENT, Mark.DERIVED


@dataclass(frozen=True)
class OneOf:
    """Fields with the same `quantity` say it in different units. A higher layer's displaces all of a lower one's."""

    quantity: str


@dataclass(frozen=True)
class Follows:
    """The value suits one choice of `leader`, and is dropped when a higher layer chooses anew."""

    leader: str


def split_commas(value: Any) -> Any:
    """A flag writes a list as A,B,C."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


def _path_text(value: Any) -> Any:
    if value == "":
        raise ValueError("it is empty")
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


PathText = Annotated[str, BeforeValidator(_path_text)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_stray_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("this is not a switch")  # pydantic would read true as 1
        return value

    @classmethod
    def marked(cls, mark: Mark) -> list[str]:
        return [name for name, field in cls.model_fields.items() if mark in field.metadata]

    def stored(self) -> Values:
        """Plain values for TOML and checkpoints."""
        return self.model_dump(mode="json", exclude_none=True, exclude=set(self.marked(TRANSIENT)))


SectionT = TypeVar("SectionT", bound=Section)


def key_for(name: str) -> str:
    """Of a flag or a TOML key. A Python keyword, such as `from`, takes a trailing underscore."""
    key = name.lstrip("-").replace("-", "_")
    return f"{key}_" if keyword.iskeyword(key) else key


def flag(key: str) -> str:
    return "--" + key.rstrip("_").replace("_", "-")


def check(values: Mapping[str, Any], sections: Iterable[type[Section]], source: str | None = None) -> Values:
    """Validate and normalise one layer. `source` is the file that it came from, for messages."""
    spell, where = (str, f" in {source}") if source else (flag, "")
    sections = list(sections)
    fields = fields_of(sections)
    values = {key: value for key, value in values.items() if value is not None}
    for key in values.keys() - fields.keys():
        raise TrainerError(f"Unknown setting {spell(key)}{where}.{did_you_mean(spell(key), map(spell, fields))}")
    for key in values:
        if rivals := [rival for rival in _rivals(key, fields) if rival in values]:
            raise TrainerError(f"Give only one of {spell(key)} and {spell(rivals[0])}{where}.")
    checked: Values = {}
    for section in sections:
        try:
            parsed = section.model_validate(select(values, section))
        except ValidationError as error:
            problem = error.errors()[0]
            name = ".".join([spell(str(problem["loc"][0])), *map(str, problem["loc"][1:])])
            reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            raise TrainerError(f"Bad {name}{where}, {problem['input']!r}: {reason}.") from None
        checked |= parsed.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    return checked


def select(values: Mapping[str, Any], *sections: type[Section]) -> Values:
    return {key: value for key, value in values.items() if any(key in section.model_fields for section in sections)}


class Layers:
    """A stored run's values under those given for this launch, which come lowest first. All have been checked."""

    def __init__(self, sections: Iterable[type[Section]], stored: Values, *given: Values) -> None:
        self._fields = fields_of(sections)
        self._layers: Sequence[Values] = (stored, *given)
        self.stored = stored
        # The given layers are merged first, so that a command means the same with and without a stored run.
        self.given: Values = {}
        for layer in given:
            self.given = self._overlay(self.given, layer)
        self.values = self._overlay(stored, self.given)

    def resolve(self, section: type[SectionT], **defaults: Any) -> SectionT:
        """The section's settings, with `defaults` under every layer."""
        return section.model_validate(select(defaults | self.values, section))

    def height(self, *keys: str) -> int:
        """The highest layer that sets any of `keys`: 0 for the stored run, and -1 for none."""
        return max((height for height, layer in enumerate(self._layers) if layer.keys() & keys), default=-1)

    def _overlay(self, lower: Values, upper: Values) -> Values:
        def displaced(key: str) -> bool:
            leaders = [mark.leader for mark in self._fields[key].metadata if isinstance(mark, Follows)]
            chosen_anew = any(leader in upper and upper[leader] != lower.get(leader) for leader in leaders)
            return chosen_anew or any(rival in upper for rival in _rivals(key, self._fields))

        return {key: value for key, value in lower.items() if not displaced(key)} | upper


def fields_of(sections: Iterable[type[Section]]) -> dict[str, FieldInfo]:
    return {name: field for section in sections for name, field in section.model_fields.items()}


def _rivals(key: str, fields: Mapping[str, FieldInfo]) -> list[str]:
    marks = [mark for mark in fields[key].metadata if isinstance(mark, OneOf)]
    return [name for name, field in fields.items() if name != key and any(mark in field.metadata for mark in marks)]
