"""Settings of `sample`, `info` and `check-data`, and those that several commands share."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt

from ddpm_trainer.config.launch import Threads
from ddpm_trainer.config.section import MOST_IMAGES, MOST_SAMPLER_STEPS, OneOf, PathText, Section, Seed, split_commas

Count = Annotated[int, Field(gt=0, le=MOST_IMAGES)]
LargeSide = Annotated[int, Field(ge=1, le=16_384)]
EmaLength = Annotated[float, Field(ge=0.001, le=0.28)]  # a little above that, the profile's power is negative

_VARIATION_STRENGTH = 0.6
_AMOUNT = OneOf("amount")
_WEIGHTS = OneOf("weights")
_WEIGHT_WITH_A_NAMED_GUIDE = 2.0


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
    count: Annotated[Count, _AMOUNT] = 16
    """The number of images."""
    per_class: Annotated[Count | None, _AMOUNT] = None
    """Write a labelled data set: this many images in a folder for each class, or for each --class."""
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
    width: LargeSide | None = None
    """For a model of --crops or a diffusers model: the width in pixels. Default: as it was trained."""
    height: LargeSide | None = None
    """Likewise, the height."""
    seamless: bool = False
    """For a model of --crops: draw a tileable picture, whose opposite edges meet."""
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


class SheetOptions(Section):
    """The sheet"""

    pictures: list[PathText] = []  # noqa: RUF012
    pick: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(split_commas)] = ()
    """The numbers of the samples to take from a folder, in their order, as 3,17,4. Default: all."""
    out: PathText = "sheet.png"
    """The sheet. Its index is written beside it, with the suffix .json."""
    columns: Count | None = None
    """Pictures in a row. Default: as near to a square as their number allows."""
    scale: Annotated[int, Field(ge=1, le=64)] = 1
    """Enlarge each pixel to a square of this side."""


class InfoOptions(Section):
    """The answer"""

    run: list[PathText] = []  # noqa: RUF012
    json_: bool = False
    """Print JSON: an object for one run, and a list of them for several."""
    gif: PathText | None = None
    """Also write an animation of the run's grids of samples to this GIF file."""
    html: PathText | None = None
    """Also write a page with the runs' samples, curves and scores side by side to this HTML file."""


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
    network: list[str] | None = None
    """For a run of a network of your own: its code, as FILE.py:CLASS. May be repeated, for runs of several classes."""

    @property
    def is_tracked_ema(self) -> bool:
        """Whether these are the weights that training validates and samples."""
        return self.weights == "ema" and not self.ema_length

    @property
    def are_chosen(self) -> bool:
        """Whether the weights were chosen, and not left to the default."""
        return bool(set(self.given_keys()) - {"base", "base_config", "vae", "network"})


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
