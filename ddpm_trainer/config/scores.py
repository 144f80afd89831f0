"""Settings of scoring, in `evaluate` and during training."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ddpm_trainer.config.data import Size
from ddpm_trainer.config.launch import Threads
from ddpm_trainer.config.section import MOST_IMAGES, PathText, Section, Seed
from ddpm_trainer.errors import TrainerError

FEWEST_IMAGES = 4  # precision and recall need a third-nearest neighbour
FEWEST_TO_TRUST = 100
ScoredCount = Annotated[int, Field(ge=FEWEST_IMAGES, le=MOST_IMAGES)]

Protocol = Literal["fid", "pytorch-fid", "fd-dinov2"]
INCEPTION = "inception"
STANDARD_COUNT = 50_000
STANDARD_FEATURES = {"fid": INCEPTION, "pytorch-fid": INCEPTION, "fd-dinov2": "facebook/dinov2-large"}
PROTOCOL_TITLES = {"fid": "FID", "pytorch-fid": "FID (as pytorch-fid)", "fd-dinov2": "FD-DINOv2"}

_USUAL_COUNT = 1000


def is_inception(features: str) -> bool:
    """Return whether --features names Inception, or a file, which can only be of its weights. DINOv2 has a folder."""
    return features == INCEPTION or Path(features).is_file() or features.endswith((".pth", ".pt", ".safetensors"))


def _check_count(count: int) -> int:
    if 0 < count < FEWEST_IMAGES:
        raise ValueError(f"scores need at least {FEWEST_IMAGES} images")
    return count


class FeatureOptions(Section):
    """Features for scores"""

    features: PathText = "dinov2"
    """dinov2, or another DINOv2 model by its name or its folder; inception (FID's network) or its weights file."""


class MilestoneScoreOptions(Section):
    """Scores during training"""

    score_samples: Annotated[int, Field(ge=0, le=MOST_IMAGES), AfterValidator(_check_count)] = 0
    """Score this many samples at each milestone; 0 is none. It is slow, so an estimate is printed."""


class EvaluateOptions(Section):
    """What to score"""

    run: list[PathText] = []  # noqa: RUF012
    reference: PathText | None = None
    """The real images; for a folder of samples, also the run whose data they are. Default: the run's held-out ones if
    there are enough, else its training images."""
    protocol: Protocol | None = None
    """Score as papers do: 50,000 samples against all training images, in Inception's features or DINOv2-large's. fid
    agrees with torch-fidelity, and pytorch-fid with that package. --features may name your copy of the weights."""
    count: ScoredCount | None = None
    """The number of samples. Default: 1000. For a folder it is all of its images, and with --protocol 50,000."""
    reference_count: ScoredCount | None = None
    """The most real images to use. Default: the same as --count; with --protocol, all."""
    usefulness: bool | None = None
    """Train a small classifier on real images, on the samples and on both, and test it on held-out real images.
    Default: on for samples with classes, unless there is a --protocol."""
    seed: Seed = 0
    """Decides the noise."""
    search: bool = False
    """Try several values of --ema-length, and then of --autoguidance. It takes about ten times as long."""
    image_size: Size | None = None
    """For two sets of images: the size at which to compare them. Default: as for training on the first; with
    --protocol, its own."""
    out: PathText | None = None
    """The folder for scores.json, copies.csv and copies.png, or for several runs comparison.html and a folder for each.
    Default: evaluation in the run folder, else in results."""
    threads: Threads | None = None
    """CPU threads per process."""

    @property
    def count_to_draw(self) -> int:
        return self.count or (STANDARD_COUNT if self.protocol else _USUAL_COUNT)

    def count_among(self, images: int) -> int:
        """Return how many of a folder's images to score."""
        return self.count_to_draw if self.count or self.protocol else images

    def real_count(self, samples: int, all_real: int) -> int:
        """Return the most real images to score that many samples against."""
        return self.reference_count or (all_real if self.protocol else max(samples, self.count_to_draw))

    @property
    def tests_usefulness(self) -> bool:
        return self.protocol is None if self.usefulness is None else self.usefulness

    def features_for(self, asked: FeatureOptions) -> str:
        """Return the feature network: any that is asked for, which must suit the protocol, or else the usual one."""
        if self.protocol is None:
            return asked.features
        standard = STANDARD_FEATURES[self.protocol]
        if asked.given_keys() and is_inception(asked.features) != is_inception(standard):
            wanted = "a file of Inception's weights" if is_inception(standard) else f"a folder with {standard}"
            raise TrainerError(f"With --protocol {self.protocol}, --features takes {wanted}, not {asked.features}.")
        return asked.features if asked.given_keys() else standard
