"""Settings in layers: defaults < the stored run < a named recipe < a config file < flags."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, reduce
from typing import Any

from pydantic import ValidationError

from ddpm_trainer.config.section import (
    FlatSettings,
    Follows,
    Needs,
    OneOf,
    Sections,
    SectionT,
    fields_of,
    flag,
    select,
    without,
)
from ddpm_trainer.config.suggestions import suggestion
from ddpm_trainer.errors import TrainerError

UNSET, STORED = -1, 0
"""The heights of a key that no layer sets, and of one that only the stored run sets. Given layers are above both."""


@dataclass(frozen=True)
class Layer:
    """The settings from one source, such as the flags or a checkpoint."""

    flat: FlatSettings = field(default_factory=dict)

    @classmethod
    def checked(cls, values: Mapping[str, Any], sections: Sections, source: str | None = None) -> "Layer":
        """Validate and normalise what a person wrote. `source` names the file, and is None for flags."""
        spell = str if source else flag
        where = f" in {source}" if source else ""
        known = fields_of(sections)
        values = {key: value for key, value in values.items() if value is not None}
        if unknown := [key for key in values if key not in known]:
            name = spell(unknown[0])
            raise TrainerError(f"Unknown setting {name}{where}.{suggestion(name, known, spell)}")
        for key in values:
            if rivals := [rival for rival in _rivals(key, sections) if rival in values]:
                raise TrainerError(f"Give only one of {spell(key)} and {spell(rivals[0])}{where}.")

        flat: FlatSettings = {}
        for section in sections:
            try:
                validated = section.model_validate(select(values, section))
            except ValidationError as error:
                problem = error.errors()[0]
                outer, *inner = (part for part in problem["loc"] if isinstance(part, str))  # not a list's index
                name = ".".join([spell(outer), *inner])
                reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
                raise TrainerError(f"Bad {name}{where}, {problem['input']!r}: {reason}.") from None
            flat |= validated.given()
        return cls(flat)

    def section(self, section: type[SectionT]) -> SectionT:
        """Return one section of these settings, with its constant defaults filled in."""
        return section.model_validate(select(self.flat, section))

    def with_values_of(self, other: "Layer", keys: Collection[str]) -> "Layer":
        """Return these settings with each of the keys as the other layer has it, or unset if it has none."""
        return Layer(without(self.flat, *keys) | {key: other.flat[key] for key in keys if key in other.flat})

    def under(self, upper: "Layer", sections: Sections) -> "Layer":
        """Return these settings with the upper ones laid over them, and without any that those displace."""
        known, needs = fields_of(sections), _needs_of(sections)

        def has_changed(leader: str) -> bool:
            if leader in upper.flat:
                return upper.flat[leader] != self.flat.get(leader, known[leader].default)
            return leader in self.flat and is_displaced(leader)

        def is_lost(need: Needs) -> bool:
            return (need.leader in upper.flat or has_changed(need.leader)) and not need.is_met_by(
                upper.flat.get(need.leader)
            )

        def is_displaced(key: str) -> bool:
            leaders = [mark.leader for mark in known[key].metadata if isinstance(mark, Follows)]
            has_rival = any(rival in upper.flat for rival in _rivals(key, sections))
            return has_rival or any(map(has_changed, leaders)) or any(map(is_lost, needs[key]))

        return Layer({key: value for key, value in self.flat.items() if not is_displaced(key)} | upper.flat)

    def unmet_needs(self, sections: Sections) -> dict[str, Needs]:
        """Return why each setting of the sections means nothing beside these settings, for those that do not."""
        known, needs = fields_of(sections), _needs_of(sections)

        def value_of(key: str) -> object:
            return self.flat[key] if key in self.flat and not unmet(key) else known[key].default

        def unmet(key: str) -> Needs | None:
            return next((need for need in needs[key] if not need.is_met_by(value_of(need.leader))), None)

        return {key: need for key in known if (need := unmet(key))}

    def refuse_meaningless(self, typed: "Layer", sections: Sections, pending: Collection[str] = ()) -> None:
        """Raise for a typed setting that would be ignored. The `pending` settings may yet be filled in."""
        known = fields_of(sections)
        for key, need in self.unmet_needs(sections).items():
            value = typed.flat.get(key)
            is_asked_for = value and (isinstance(value, str) or value != known[key].default)  # a number may be neutral
            if is_asked_for and (need.leader in self.flat or need.leader not in pending):
                raise TrainerError(f"{flag(key)} {need}.")


@dataclass(frozen=True)
class Layers:
    """All that decides the settings of one launch."""

    sections: Sections
    given: tuple[Layer, ...]
    """Any named recipe, and then what the user has written, lowest first."""
    stored: Layer = field(default_factory=Layer)
    defaults: Layer = field(default_factory=Layer)
    """From the recipe that was chosen, its formulas and any base model."""
    found: Layer = field(default_factory=Layer)
    """Facts about the data, the base model or an optimizer. They overrule all else."""

    @cached_property
    def merged_given(self) -> Layer:
        """The given layers as one. They merge first, so that a command means the same with and without a stored run."""
        return self._merge(*self.given)

    @cached_property
    def typed(self) -> Layer:
        """What the user has written."""
        return self._merge(*self.given[1:])

    @cached_property
    def merged(self) -> Layer:
        """All the layers as one."""
        return Layer(self._merge(self.defaults, self.stored, self.merged_given).flat | self.found.flat)

    def section(self, section: type[SectionT]) -> SectionT:
        """Return one section of the merged settings, with its constant defaults filled in."""
        return self.merged.section(section)

    def is_given(self, key: str) -> bool:
        """Return whether this launch sets the key itself, and does not leave it to the stored run or a default."""
        return key in self.merged_given.flat

    def over(self, stored: Layer) -> "Layers":
        """Return the same given layers over a stored run. The recipe that it began with has no more to say to it."""
        if "recipe" in stored.flat and stored.flat["recipe"] == self.typed.flat.get("recipe"):
            return replace(self, given=(Layer(), *self.given[1:]), stored=stored)
        return replace(self, stored=stored)

    def with_values_of(self, saved: Layer, keys: Collection[str]) -> "Layers":
        """Return these layers with each of the keys as `saved` has it, whatever is given or stored."""
        given = tuple(Layer(without(layer.flat, *keys)) for layer in self.given)
        defaults = Layer(without(self.defaults.flat, *keys))
        return replace(self, given=given, stored=self.stored.with_values_of(saved, keys), defaults=defaults)

    def height(self, *keys: str) -> int:
        """Return the number of the highest layer that sets any of the keys: UNSET, STORED, or 1 and up if given."""
        layers = enumerate((self.stored, *self.given), STORED)
        return max((height for height, layer in layers if layer.flat.keys() & keys), default=UNSET)

    def with_found(self, facts: FlatSettings) -> "Layers":
        return replace(self, found=Layer(self.found.flat | facts))

    def with_defaults(self, values: FlatSettings) -> "Layers":
        """Return these layers with values for the settings that have none yet."""
        return replace(self, defaults=Layer(values | self.merged.flat))

    def _merge(self, *layers: Layer) -> Layer:
        return reduce(lambda lower, upper: lower.under(upper, self.sections), layers, Layer())


@cache
def _needs_of(sections: Sections) -> dict[str, list[Needs]]:
    return {
        key: [*section.needs, *(mark for mark in field.metadata if isinstance(mark, Needs))]
        for section in sections
        for key, field in section.model_fields.items()
    }


@cache
def _rivals(key: str, sections: Sections) -> list[str]:
    """Return the other keys that say the same quantity as this one."""
    known = fields_of(sections)
    marks = [mark for mark in known[key].metadata if isinstance(mark, OneOf)]
    return [other for other in known if other != key and any(mark in known[other].metadata for mark in marks)]
