"""Comparing a launch's settings with those of the checkpoint that it resumes."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from pydantic.fields import FieldInfo

from ddpm_trainer.config.flat import FlatSettings
from ddpm_trainer.config.inheritance import dictated_by
from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.model import describes_a_model
from ddpm_trainer.config.run import RunConfig
from ddpm_trainer.config.section import DERIVED, FIXED, Sections, fields_of, flag
from ddpm_trainer.errors import TrainerError


@dataclass(frozen=True)
class SavedSettings:
    """The settings in the checkpoint that a launch resumes."""

    layer: Layer
    path: Path
    step: int
    is_foreign: bool
    """Another trainer wrote it, so most of its settings are unknown."""

    def refuse_given_changes(self, options: Layers) -> None:
        """Raise if a setting that defines the run is given with another value. This can be asked before any work."""
        given = options.merged_given.flat
        self._refuse_changes(given, options.sections, compared=given)

    def refuse_resolved_changes(self, config: RunConfig, sections: Sections) -> None:
        """Raise if a setting that defines the run has come out otherwise, as when the data has changed."""
        resolved = config.to_flat()
        self._refuse_changes(resolved, sections, compared=resolved if self.is_foreign else fields_of(sections))

    def refuse_other_images(self, fingerprint: str, changes: str) -> None:
        """Raise if the data is not the run's. `changes` names the files that differ, if they are known."""
        if changes and self.layer.flat.get("fingerprint") != fingerprint:
            raise self._refusal("fingerprint", f"the data ({changes})")

    def describe_changes(self, config: RunConfig, sections: Sections) -> dict[str, str]:
        """Return a line for each setting that has changed, by its key."""
        if self.is_foreign:
            return {}
        before, now = self.layer.flat, config.to_flat()
        return {
            key: f"after step {self.step}: {key} changed from {_show(before.get(key))} to {_show(now.get(key))}"
            for key, field in fields_of(sections).items()
            if before.get(key, field.default) != now.get(key, field.default) and key != "calibrated_minutes"
        }

    def _refuse_changes(self, now: FlatSettings, sections: Sections, compared: Container[str]) -> None:
        """Raise for the first of the `compared` settings that defines the run and has changed."""
        before = self.layer.flat
        for key, field in _fixed_fields(sections):
            is_known = key in before or not self.is_foreign
            old = before.get(key, field.default)
            new = now.get(key, field.default)
            if key in compared and is_known and old != new:
                raise self._refusal(key, field.title or f"{flag(key)} from {_show(old)} to {_show(new)}")

    def _refusal(self, key: str, change: str) -> TrainerError:
        is_free = key != "base_fingerprint" and key not in dictated_by(self.layer.flat)
        keep = f", and add --from {self.path} to keep the weights" if is_free and describes_a_model(self.layer) else ""
        return TrainerError(
            f"Cannot change {change} in the run at {self.path}. Start a new run with another --out{keep}."
        )


def _fixed_fields(sections: Sections) -> list[tuple[str, FieldInfo]]:
    """Return the settings that define a run. Flags come first, since they often cause a derived one to change."""
    fixed = [(key, field) for key, field in fields_of(sections).items() if FIXED in field.metadata]
    return sorted(fixed, key=lambda item: DERIVED in item[1].metadata)


def _show(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "unset" if value is None else str(value)
