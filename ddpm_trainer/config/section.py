"""The schema of what can be typed.

A `Section` is a group of settings. Each field is declared once, and becomes a flag, its help and a TOML key.
The keys of all sections share one flat namespace. Marks in a field's annotation say how it behaves between layers
and between launches.
"""

import keyword
import os
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator
from pydantic.fields import FieldInfo

FlatSettings = dict[str, Any]
"""Settings as plain values by their keys, which is their form in config.toml, checkpoints and exports."""


class Mark(Enum):
    """How a setting behaves between launches."""

    FIXED = auto()
    """It defines the run: a change is refused on resume."""
    TRANSIENT = auto()
    """It concerns one launch, and is never stored."""
    DERIVED = auto()
    """It is stored, but is not a flag: the program works it out, or only a config file can say it."""


FIXED = Mark.FIXED
TRANSIENT = Mark.TRANSIENT
DERIVED = Mark.DERIVED


@dataclass(frozen=True)
class OneOf:
    """A mark for fields that say one `quantity` in different units. A higher layer's replaces all of a lower one's."""

    quantity: str


@dataclass(frozen=True)
class Follows:
    """A mark for a value that suits one choice of `leader`. It is dropped when a higher layer chooses another."""

    leader: str


@dataclass(frozen=True)
class Needs:
    """A mark for a setting that means something only if `leader` has one of the `choices`, or without any, is on.

    Otherwise it is refused if it was typed, and left out if it came from a recipe or a base model.
    """

    leader: str
    choices: tuple[object, ...] = ()
    reason: str = ""
    """What follows the flag in a refusal, unless that is plain from the rest."""

    def is_met_by(self, value: object) -> bool:
        return value in self.choices if self.choices else bool(value)

    def __str__(self) -> str:
        return self.reason or f"needs {flag(self.leader)} {' or '.join(map(str, self.choices))}".strip()


AUTO: Any = None
"""The default of a setting that a recipe, a formula or the data fills in. Once a run is resolved, it has a value."""


class Section(BaseModel):
    """A group of settings: first as they were typed, and once they are resolved, as a component reads them.

    A subclass's docstring is its heading in `--help`. A field's default holds wherever no recipe says otherwise.
    """

    needs: ClassVar[tuple[Needs, ...]] = ()
    """The marks that all of its fields share."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _leave_none_unset(cls, values: Any) -> Any:
        return (
            {key: value for key, value in values.items() if value is not None} if isinstance(values, dict) else values
        )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_stray_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("this is not a switch")  # pydantic would read true as 1
        return value

    def given_keys(self) -> list[str]:
        """Return the keys that were set and not left to their defaults, in the order of their declaration."""
        return [key for key in type(self).model_fields if key in self.model_fields_set]

    def given(self) -> FlatSettings:
        """Return the settings that were set."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True, warnings=False)

    def stored(self) -> FlatSettings:
        """Return the settings that a run keeps, with their defaults."""
        transient = {key for key, field in type(self).model_fields.items() if TRANSIENT in field.metadata}
        return self.model_dump(mode="json", exclude=transient, exclude_none=True, warnings=False)

    def but(self, **values: Any) -> Self:
        """Return a copy with these values."""
        return self.model_copy(update=values)


SectionT = TypeVar("SectionT", bound=Section)
Sections = tuple[type[Section], ...]


@cache
def fields_of(sections: Sections) -> dict[str, FieldInfo]:
    """Return the fields of all the sections, by key."""
    return {key: field for section in sections for key, field in section.model_fields.items()}


def select(settings: Mapping[str, Any], *sections: type[Section]) -> FlatSettings:
    """Return the settings that belong to any of the sections."""
    return {key: value for key, value in settings.items() if any(key in section.model_fields for section in sections)}


def without(settings: Mapping[str, Any], *keys: str) -> FlatSettings:
    """Return all the settings but these."""
    return {key: value for key, value in settings.items() if key not in keys}


def key_for(name: str) -> str:
    """Return the key of a flag or of a TOML name. A Python keyword, such as `from`, takes a trailing underscore."""
    key = name.lstrip("-").replace("-", "_")
    return f"{key}_" if keyword.iskeyword(key) else key


def flag(key: str) -> str:
    """Return the flag that sets a key."""
    return "--" + key.rstrip("_").replace("_", "-")


def split_commas(value: Any) -> Any:
    """Read a list that a flag writes as A,B,C."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


def _expand_path(value: Any) -> Any:
    if value == "":
        raise ValueError("it is empty")
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


PathText = Annotated[str, BeforeValidator(_expand_path)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]

# Limits, here and in the fields, are far above real use. They are there to catch a slip at once.
MOST_IMAGES = 1_000_000
MOST_SAMPLER_STEPS = 100_000
