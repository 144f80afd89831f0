"""Settings of scoring, and of the commands besides `train`: `sample`, `evaluate`, `export`, `info` and `check-data`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat

from ddpm_trainer.config.data import Side, Size
from ddpm_trainer.config.launch import Threads
from ddpm_trainer.config.section import MOST_IMAGES, MOST_SAMPLER_STEPS, OneOf, PathText, Section, Seed

FEWEST_IMAGES = 4  # precision and recall need a third-nearest neighbour
FEWEST_TO_TRUST = 100

Count = Annotated[int, Field(gt=0, le=MOST_IMAGES)]
ScoredCount = Annotated[int, Field(ge=FEWEST_IMAGES, le=MOST_IMAGES)]
EmaLength = Annotated[float, Field(ge=0.001, le=0.28)]  # a little above that, the profile's power is negative

_VARIATION_STRENGTH = 0.6
_WEIGHTS = OneOf("weights")
_WEIGHT_WITH_A_NAMED_GUIDE = 2.0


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


class OverwriteOptions(Section):
    """Files that are there already"""

    overwrite: bool = False
    """Replace files of the same name, but never one that the command reads."""


class TrainingDataOptions(Section):
    """The training images, among which copies are looked for"""

    data: PathText | None = None
    """Where they are, if they have moved or the model is an export. Default: where the run last read them."""
    cache_dir: PathText | None = None
    """Where decoded images and their features are kept."""


class SampleOptions(Section):
    """What to sample"""

    run: PathText = ""
    out: PathText | None = None
    """The folder for the images. They are numbered after any that it holds."""
    count: Count = 16
    """The number of images."""
    seed: Seed = 0
    """Decides the noise."""
    steps: Annotated[int, Field(gt=0, le=MOST_SAMPLER_STEPS)] | None = None
    """Short for --sample-steps."""
    image: PathText | None = None
    """A picture to vary, or with --mask to inpaint."""
    mask: PathText | None = None
    """White where --image or --input is to be painted anew, and black where it stays. With --input, it may be a
    folder of masks that are named like the inputs."""
    strength: Annotated[float, Field(gt=0, le=1)] | None = None
    """How far --image is noised. Default: 0.6, and 1 with --mask."""
    width: Side | None = None
    """For a diffusers model: the width in pixels. Default: as it was trained."""
    height: Side | None = None
    """For a diffusers model: the height in pixels."""
    interpolate_to: Seed | None = None
    """Interpolate from the first image of --seed to the first of this seed."""
    copies: bool = True
    """With --no-copies, each picture that copies a training image is left out, and another is drawn in its place."""
    grid: bool = False
    """Also write grid.png, with a row for each class or prompt. If that name is taken, a number is added to it."""
    gif: bool = False
    """Also write denoising.gif, of the grid after each step."""
    save_noise: bool = False
    """Also write noise.npz, from which an ONNX export gives these same images."""
    batch_size: Count | None = None
    """Images computed at once. Default: to suit the model."""
    threads: Threads | None = None
    """CPU threads per process."""

    @property
    def strength_or_default(self) -> float:
        return self.strength or (1.0 if self.mask else _VARIATION_STRENGTH)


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


class ExportOptions(Section):
    """The export"""

    run: PathText = ""
    out: PathText | None = None
    """A new or empty folder."""
    format: Literal["safetensors", "diffusers", "lora", "kohya", "onnx"] = "safetensors"
    """safetensors is for ddpm_trainer.load. diffusers is a stock pipeline, with any LoRA merged. lora is the adapter
    alone, and kohya the same in one file for ComfyUI and A1111. onnx is the whole sampler of one of our networks."""
    allow_copies: bool = False
    """Export a model that was seen to copy its training images, or that cannot be checked. Its card says so."""


class CardOptions(Section):
    """The model card"""

    title: str = "A diffusion model"
    """Its heading."""
    credit: str | None = None
    """A sentence on whose the training images are."""
    license: str | None = None
    """The model's licence by its identifier on the Hub, such as mit or cc-by-4.0."""
    pictures: bool | None = None
    """Show the run's grid even if it has real images and inputs, as an image-to-image model's has, or was drawn from
    the data's captions. Default: only samples that owe nothing to a particular example."""


class InfoOptions(Section):
    """The answer"""

    run: list[PathText] = []  # noqa: RUF012
    json_: bool = False
    """Print JSON: an object for one run, and a list of them for several."""
    gif: PathText | None = None
    """Also write an animation of the run's grids of samples to this GIF file."""


class PictureOptions(Section):
    """Pictures to write"""

    dump: PathText | None = None
    """A folder for every image as the model will see it, each under its own name with .png added."""
    sheet: PathText | None = None
    """A PNG file for a contact sheet of up to 100 of them."""
    buckets: bool = False
    """Show the aspect-ratio buckets that a text-to-image fine-tune would use at --image-size."""


class WeightOptions(Section):
    """Which weights"""

    best: bool = False
    """Take the run's best milestone, by its Frechet distance or without scores by its held-out loss, in place of
    its last weights that do not copy."""
    weights: Annotated[Literal["ema", "live"], _WEIGHTS] = "ema"
    """The moving average, or the weights of the last step."""
    ema_length: Annotated[EmaLength | None, _WEIGHTS] = None
    """Mix an average of this relative length from the run's checkpoints. The tracked one has 0.05."""
    base: PathText | None = None
    """Your copy of a fine-tune's base model, if it has moved or the model is someone else's export."""
    base_config: PathText | None = None
    """Likewise, the pipeline whose configs describe a base that is a single file."""
    vae: PathText | None = None
    """Likewise, your copy of the autoencoder that the model was trained with."""

    @property
    def is_tracked_ema(self) -> bool:
        """Whether these are the weights that training validates and samples."""
        return self.weights == "ema" and not self.ema_length

    @property
    def are_chosen(self) -> bool:
        """Whether the weights were chosen, and not left to the default."""
        return bool(set(self.given_keys()) - {"base", "base_config", "vae"})


class GuideOptions(Section):
    """Autoguidance"""

    autoguidance: NonNegativeFloat | None = None
    """Steer away from a worse model by this weight, at twice the work. 1 is none. Default: 1, and 2 with --guide."""
    guide: PathText | None = None
    """That model, or the number of a milestone. Default: the run's milestone at about a fifth of its length."""

    @property
    def weight(self) -> float:
        """The weight of autoguidance, where 1 is none."""
        if self.autoguidance is not None:
            return self.autoguidance
        return _WEIGHT_WITH_A_NAMED_GUIDE if self.guide else 1.0
