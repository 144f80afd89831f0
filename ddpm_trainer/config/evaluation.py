"""Settings of scoring."""

from typing import Annotated

from pydantic import AfterValidator, Field

from ddpm_trainer.config.section import MOST_IMAGES, Section

FEWEST_IMAGES = 4  # precision and recall need a third-nearest neighbour
FEWEST_TO_TRUST = 100


def _check_count(count: int) -> int:
    if 0 < count < FEWEST_IMAGES:
        raise ValueError(f"scores need at least {FEWEST_IMAGES} images")
    return count


class FeatureOptions(Section):
    """Features for scores"""

    features: str = "dinov2"
    """dinov2, inception (the standard FID's network), or another DINOv2 model by name or path."""


class MilestoneScoreOptions(Section):
    """Scores during training"""

    score_samples: Annotated[int, Field(ge=0, le=MOST_IMAGES), AfterValidator(_check_count)] = 0
    """Score this many samples at each milestone; 0 is none. It is slow, so an estimate is printed."""
