"""Settings in layers: defaults < the stored run < a recipe < a config file < flags."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

from pydantic import ValidationError

from ddpm_trainer.config.flat import FlatSettings, given_in, select, without
from ddpm_trainer.config.limits import first_excess
from ddpm_trainer.config.section import FIXED, Follows, OneOf, Sections, SectionT, fields_of, flag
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
            if excess := first_excess(validated):
                raise TrainerError(f"{spell(excess[0])}{where} is over the limit of {excess[1]}.")
            flat |= given_in(validated)
        return cls(flat)

    def section(self, section: type[SectionT]) -> SectionT:
        """Return one section of these settings, with its constant defaults filled in."""
        return section.model_validate(select(self.flat, section))

    def with_values_of(self, other: "Layer", keys: Collection[str]) -> "Layer":
        """Return these settings with each of the keys as the other layer has it, or unset if it has none."""
        return Layer(without(self.flat, *keys) | {key: other.flat[key] for key in keys if key in other.flat})

    def as_table(self) -> Mapping[str, object]:
        """Return the settings by name, to show to a person."""
        return self.flat


@dataclass(frozen=True)
class Layers:
    """The layers that were given for this launch, lowest first, over those of the stored run."""

    sections: Sections
    given: tuple[Layer, ...]
    stored: Layer = field(default_factory=Layer)

    @cached_property
    def merged_given(self) -> Layer:
        """The given layers as one. They merge first, so that a command means the same with and without a stored run."""
        return reduce(self._overlay, self.given, Layer())

    @cached_property
    def merged(self) -> Layer:
        """All the layers as one."""
        return self._overlay(self.stored, self.merged_given)

    def section(self, section: type[SectionT]) -> SectionT:
        """Return one section of the merged settings, with its constant defaults filled in."""
        return self.merged.section(section)

    def is_given(self, key: str) -> bool:
        """Return whether this launch sets the key itself, and does not leave it to the stored run or a default."""
        return key in self.merged_given.flat

    def over(self, stored: Layer) -> "Layers":
        """Return the same given layers over another stored run."""
        return replace(self, stored=stored)

    def with_values_of(self, saved: Layer, keys: Collection[str]) -> "Layers":
        """Return these layers with each of the keys as `saved` has it, whatever is given or stored."""
        given = tuple(Layer(without(layer.flat, *keys)) for layer in self.given)
        return replace(self, given=given, stored=self.stored.with_values_of(saved, keys))

    def height(self, *keys: str) -> int:
        """Return the number of the highest layer that sets any of the keys: UNSET, STORED, or 1 and up if given."""
        layers = enumerate((self.stored, *self.given), STORED)
        return max((height for height, layer in layers if layer.flat.keys() & keys), default=UNSET)

    def _overlay(self, lower: Layer, upper: Layer) -> Layer:
        known = fields_of(self.sections)

        def meant_for(key: str, leader: str) -> Any:
            """Return the choice that a lower setting goes with: its own layer's, or else a default that has a name."""
            default = known[leader].default
            # A stored run keeps what defines it. Release 1 dropped such a setting, and the same command must resume.
            is_settled = leader in self.stored.flat and FIXED in known[key].metadata
            return lower.flat.get(leader, default if isinstance(default, str) and not is_settled else None)

        def is_displaced(key: str) -> bool:
            leaders = [mark.leader for mark in known[key].metadata if isinstance(mark, Follows)]
            leader_changed = any(name in upper.flat and upper.flat[name] != meant_for(key, name) for name in leaders)
            return leader_changed or any(rival in upper.flat for rival in _rivals(key, self.sections))

        return Layer({key: value for key, value in lower.flat.items() if not is_displaced(key)} | upper.flat)


def _rivals(key: str, sections: Sections) -> list[str]:
    """Return the other keys that say the same quantity as this one."""
    known = fields_of(sections)
    marks = [mark for mark in known[key].metadata if isinstance(mark, OneOf)]
    return [other for other in known if other != key and any(mark in known[other].metadata for mark in marks)]
