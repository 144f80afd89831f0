"""Settings of scoring, in `evaluate` and during training."""

from typing import Annotated

from pydantic import AfterValidator, Field

from ddpm_trainer.config.data import Size
from ddpm_trainer.config.launch import Threads
from ddpm_trainer.config.section import MOST_IMAGES, PathText, Section, Seed

FEWEST_IMAGES = 4  # precision and recall need a third-nearest neighbour
FEWEST_TO_TRUST = 100
ScoredCount = Annotated[int, Field(ge=FEWEST_IMAGES, le=MOST_IMAGES)]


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


class EvaluateOptions(Section):
    """What to score"""

    run: PathText = ""
    reference: PathText | None = None
    """The real images. Default: the run's held-out ones if there are enough, else its training images."""
    count: ScoredCount = 1000
    """The number of samples."""
    reference_count: ScoredCount | None = None
    """The most real images to use. Default: the same as --count."""
    seed: Seed = 0
    """Decides the noise."""
    search: bool = False
    """Try several values of --ema-length, and then of --autoguidance. It takes about ten times as long."""
    image_size: Size | None = None
    """For two sets of images: the size at which to compare them. Default: as for training on the first."""
    out: PathText | None = None
    """The folder for scores.json, copies.csv and copies.png. Default: evaluation in the run folder, else in results."""
    threads: Threads | None = None
    """CPU threads per process."""
