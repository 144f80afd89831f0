"""The schema of what can be typed.

A `Section` is a group of settings. Each field is declared once, and becomes a flag, its help and a TOML key.
The keys of all sections share one flat namespace. Marks in a field's annotation say how it behaves between layers
and between launches.
"""

import keyword
import os
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo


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


class Section(BaseModel):
    """A group of settings as they were typed. A subclass's docstring is its heading in `--help`.

    A constant default stands in the field. A default that depends on something else is None here, and is chosen by
    the function that turns the section into a spec.

    A stored run that lacks a key gets the field's default, which must therefore give the old behaviour. Where new
    runs get a better one, that is in defaults.py, and the field's help names it.
    """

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

    def given_keys(self) -> list[str]:
        """Return the keys that were set and not left to their defaults, in the order of their declaration."""
        return [key for key in type(self).model_fields if key in self.model_fields_set]


SectionT = TypeVar("SectionT", bound=Section)
Sections = tuple[type[Section], ...]


def fields_of(sections: Iterable[type[Section]]) -> dict[str, FieldInfo]:
    """Return the fields of all the sections, by key."""
    return {key: field for section in sections for key, field in section.model_fields.items()}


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
