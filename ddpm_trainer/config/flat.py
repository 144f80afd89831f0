"""Settings as one flat dict of plain values, which is their form in config.toml, checkpoints and exports.

Only `config` and `storage` may import this module. Every other package works with sections and specs.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ddpm_trainer.config.section import Section

FlatSettings = dict[str, Any]


def select(settings: Mapping[str, Any], *sections: type[Section]) -> FlatSettings:
    """Return the settings that belong to any of the sections."""
    return {key: value for key, value in settings.items() if any(key in section.model_fields for section in sections)}


def without(settings: Mapping[str, Any], *keys: str) -> FlatSettings:
    """Return all the settings but these."""
    return {key: value for key, value in settings.items() if key not in keys}


def plain(**settings: Any) -> FlatSettings:
    """Return the settings as TOML can hold them: with lists for tuples, and with no key for None."""
    present = {key: value for key, value in settings.items() if value is not None}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in present.items()}


def flatten(spec: Any) -> FlatSettings:
    """Return the fields of a dataclass whose names are stored keys."""
    return plain(**{field.name: getattr(spec, field.name) for field in fields(spec)})


def given_in(section: Section) -> FlatSettings:
    """Return those of a section's settings that were set."""
    return section.model_dump(mode="json", exclude_unset=True, exclude_none=True)
