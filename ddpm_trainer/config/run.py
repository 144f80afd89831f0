"""Every setting of `ddpm-trainer train`. Importing this does not import torch."""

from typing import Annotated

from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.config.evaluation import FeatureSettings, MilestoneScoreSettings
from ddpm_trainer.config.fine_tuning import FineTuningSettings, TextSettings
from ddpm_trainer.config.networks import NetworkSettings
from ddpm_trainer.config.objectives import ObjectiveSettings, SamplingSettings
from ddpm_trainer.config.section import TRANSIENT, PathText, Section
from ddpm_trainer.config.training import SECTIONS as LOOP_SECTIONS


class PlaceSettings(Section):
    """The run"""

    out: Annotated[PathText | None, TRANSIENT] = None
    """The run folder. Default: results/<name of the data>."""


SECTIONS: tuple[type[Section], ...] = (
    PlaceSettings,
    ReadingOptions,
    UsageOptions,
    *LOOP_SECTIONS,
    NetworkSettings,
    ObjectiveSettings,
    SamplingSettings,
    FineTuningSettings,
    TextSettings,
    MilestoneScoreSettings,
    FeatureSettings,
)
