"""Every setting of `ddpm-trainer train`. Importing this does not import torch."""

from typing import Annotated

from ddpm_trainer.data.settings import ReadingSettings, UsageSettings
from ddpm_trainer.diffusion.settings import ObjectiveSettings, SamplingSettings
from ddpm_trainer.evaluation.settings import FeatureSettings, MilestoneScoreSettings
from ddpm_trainer.networks.settings import NetworkSettings
from ddpm_trainer.pretrained.settings import FineTuningSettings, TextSettings
from ddpm_trainer.settings import TRANSIENT, PathText, Section
from ddpm_trainer.training.settings import SECTIONS as LOOP_SECTIONS


class PlaceSettings(Section):
    """The run"""

    out: Annotated[PathText | None, TRANSIENT] = None
    """The run folder. Default: results/<name of the data>."""


SECTIONS: tuple[type[Section], ...] = (
    PlaceSettings,
    ReadingSettings,
    UsageSettings,
    *LOOP_SECTIONS,
    NetworkSettings,
    ObjectiveSettings,
    SamplingSettings,
    FineTuningSettings,
    TextSettings,
    MilestoneScoreSettings,
    FeatureSettings,
)
