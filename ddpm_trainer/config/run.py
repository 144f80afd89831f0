"""The resolved config of a whole run, which is what its config.toml and its checkpoints store."""

from collections.abc import Mapping
from dataclasses import dataclass

from ddpm_trainer.config.data import DataSpec
from ddpm_trainer.config.evaluation import ScoringSpec
from ddpm_trainer.config.flat import FlatSettings, flatten, without
from ddpm_trainer.config.launch import LaunchSpec
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.output import OutputSpec
from ddpm_trainer.config.schedule import ScheduleSpec
from ddpm_trainer.config.update import UpdateSpec


@dataclass(frozen=True)
class JobSpec:
    """What is trained on what. The loop stores this, and never reads it."""

    data: DataSpec
    model: ModelSpec | None
    """None for a user's own module on our data."""
    scoring: ScoringSpec

    def to_flat(self) -> FlatSettings:
        of_data = self.data.to_flat()
        of_model = without(self.model.to_flat(), *of_data) if self.model else {}  # both know the images' form
        return of_data | of_model | flatten(self.scoring)


@dataclass(frozen=True)
class RunConfig:
    """Every setting of a run, resolved."""

    job: JobSpec | None
    """None for a library user's own module and data."""
    seed: int
    schedule: ScheduleSpec
    update: UpdateSpec
    output: OutputSpec
    launch: LaunchSpec

    @property
    def last_step(self) -> int:
        """The step after which this launch ends, unless something stops it sooner."""
        total = self.schedule.total_steps
        return min(total, self.launch.stop_at_step or total)

    def to_flat(self) -> FlatSettings:
        of_job = self.job.to_flat() if self.job else {}
        return of_job | flatten(self.output) | self.schedule.to_flat() | self.update.to_flat() | self.launch.to_flat()

    def as_table(self) -> Mapping[str, object]:
        """Return the settings by name, to show to a person."""
        return self.to_flat()
