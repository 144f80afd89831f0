"""The resolved config of a whole run, and how it compares with that of the checkpoint that a launch resumes."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from pydantic.fields import FieldInfo

from ddpm_trainer.config.inheritance import dictated_by
from ddpm_trainer.config.launch import LaunchOptions, OutputOptions
from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.schedule import ScheduleSpec
from ddpm_trainer.config.section import DERIVED, FIXED, FlatSettings, Sections, fields_of, flag
from ddpm_trainer.config.update import UpdateOptions
from ddpm_trainer.errors import TrainerError


@dataclass(frozen=True)
class RunConfig:
    """Every setting of a run, resolved."""

    job: Layer
    """What is trained on what. The loop stores this, and never reads it."""
    seed: int
    schedule: ScheduleSpec
    update: UpdateOptions
    output: OutputOptions
    launch: LaunchOptions

    @property
    def last_step(self) -> int:
        """The step after which this launch ends, unless something stops it sooner."""
        total = self.schedule.total_steps
        return min(total, self.launch.stop_at_step or total)

    def stored(self) -> FlatSettings:
        """Return the settings that its config.toml and its checkpoints have."""
        output = self.output.but(save_every=self.schedule.save_every)
        of_the_loop = (output, self.schedule.stored_options, self.update, self.launch)
        return self.job.flat | {key: value for section in of_the_loop for key, value in section.stored().items()}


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
        given = options.merged_given.flat | options.found.flat
        self._refuse_changes(given, options.sections, compared=given)

    def refuse_resolved_changes(self, config: RunConfig, sections: Sections) -> None:
        """Raise if a setting that defines the run has come out otherwise, as when the data has changed."""
        resolved = config.stored()
        self._refuse_changes(resolved, sections, compared=resolved if self.is_foreign else fields_of(sections))

    def refuse_other_images(self, fingerprint: str, changes: str) -> None:
        """Raise if the data is not the run's. `changes` names the files that differ, if they are known."""
        if changes and self.layer.flat.get("fingerprint") != fingerprint:
            raise self._refusal("fingerprint", f"the data ({changes})")

    def describe_changes(self, config: RunConfig, sections: Sections) -> dict[str, str]:
        """Return a line for each setting that has changed, by its key."""
        if self.is_foreign:
            return {}
        before, now = self.layer.flat, config.stored()
        return {
            key: f"after step {self.step}: {key} changed from {_show(before.get(key))} to {_show(now.get(key))}"
            for key, field in fields_of(sections).items()
            if before.get(key, field.default) != now.get(key, field.default)
            and key not in ("calibrated_minutes", "recipe")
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
        is_free = key != "base_fingerprint" and key not in dictated_by(ModelSpec(self.layer))
        keep = (
            f", and add --from {self.path} to keep the weights" if is_free and ModelSpec(self.layer).is_built_in else ""
        )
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
