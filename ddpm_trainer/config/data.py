"""Settings of the data: which images to read, at what size, and how to use them."""

import codecs
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from PIL import ImageColor
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from ddpm_trainer.config.inputs import ONE_SOURCE_OF_INPUTS, DataLocation, InputOptions, ResizeFilter, Task
from ddpm_trainer.config.section import (
    AUTO,
    DERIVED,
    FIXED,
    TRANSIENT,
    FlatSettings,
    Needs,
    PathText,
    Section,
    select,
    split_commas,
)
from ddpm_trainer.errors import TrainerError

NO_METADATA = "none"
IN_PIXELS = Needs("latent_stride", (None,), "works on pixels, and cannot go with --vae")

LARGEST_SIDE = 4096
MOST_CHANNELS = 512
PICTURE_CHANNELS = (1, 3, 4)

_HELD_OUT_SHARE = 0.02
_LARGEST_HELD_OUT_SHARE = 0.1
_FEWEST_HELD_OUT = 10
_MOST_HELD_OUT = 1000
_FEWEST_TO_HOLD_OUT_FROM = 50
# An image-to-image model is judged by what it makes of inputs that it has not seen, so even a small set spares some.
_HELD_OUT_PAIRS = 16
_LARGEST_SHARE_OF_PAIRS = 0.15
_FEWEST_PAIRS_TO_HOLD_OUT_FROM = 20


def _parse_size(value: Any) -> Any:
    """Read N or HEIGHTxWIDTH as two sides."""
    if not isinstance(value, int | str):
        return value
    sides = re.split(r"\s*[xX,\u00d7]\s*", str(value).strip())
    if len(sides) > 2 or not all(side.lstrip("-").isdecimal() for side in sides):
        raise ValueError("write N or HEIGHTxWIDTH")
    return sides[0], sides[-1]


def _parse_colour(name: str) -> str:
    """Read any of Pillow's names for a colour as #rrggbb."""
    return "#{:02x}{:02x}{:02x}".format(*ImageColor.getrgb(name))


def _parse_encoding(name: str) -> str:
    """Return Python's own name for a text encoding."""
    try:
        b" ".decode(name, errors="replace")
    except (LookupError, ValueError):
        raise ValueError("no text encoding has this name; try utf-8, cp1252, cp1251, shift-jis or gbk") from None
    return codecs.lookup(name).name


def _parse_range(value: Any) -> Any:
    """Read BLACK,WHITE."""
    ends = split_commas(value)
    if not isinstance(ends, list | tuple) or len(ends) != 2:
        raise ValueError("write BLACK,WHITE")
    return ends


def _refuse_empty_range(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] == ends[1]:
        raise ValueError("black and white must differ")
    return ends


Names = Annotated[tuple[str, ...], BeforeValidator(split_commas)]
Encoding = Annotated[str, AfterValidator(_parse_encoding)]
ValueRange = Annotated[tuple[float, float], BeforeValidator(_parse_range), AfterValidator(_refuse_empty_range)]
Side = Annotated[int, Field(ge=1, le=LARGEST_SIDE)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_parse_size)]
Channels = Annotated[int, Field(ge=1, le=MOST_CHANNELS)]
Bits = Annotated[Literal[8, 16], BeforeValidator(lambda value: int(value) if value in ("8", "16") else value)]


def shown_channels(channels: int, *, bands: bool) -> int:
    """Return how many of the first channels make the picture that grids show, and that scores and checks judge."""
    return channels if not bands else 3 if channels >= 3 else 1


class OwnForm(Section):
    """How the data's files hold their values, where that is not as an ordinary picture. Samples are written alike."""

    suffix: Literal[".png", ".tif", ".npy"]
    dtype: Annotated[str, Field(pattern=r"^(u?int(8|16|32|64)|float(16|32|64))$")]
    black: float
    white: float


class _Location(Section):
    data: PathText | None = None
    """A folder, archive, array or Parquet file, a pattern of them, hf:NAME[@REVISION], cifar10, mnist or
    fashion-mnist. Default: a small bundled set."""


class ImageOptions(Section):
    """The form of a model's images, and how a picture of another form is brought to it."""

    image_size: Annotated[Size, FIXED] = AUTO
    """N or HxW. The height is first here, though sizes are printed as width x height.
    Default: the images' own if they have one size up to 64, else 64."""
    channels: Annotated[Channels, FIXED] = AUTO
    """4 keeps transparency. Default: all the bands of scientific images, 1 if nearly every image is grey, else 3."""
    bands: Annotated[bool | None, FIXED] = None
    """The channels are measurements, and not colours or transparency. Default: on if there are 2 or over 4."""
    bits: Annotated[Bits, FIXED] = AUTO
    """The depth at which images are kept. With 16, samples have the data's own type and range. Default: 16 if most
    images have over 8 bits."""
    own_form: Annotated[OwnForm | None, Field(title="the type and range of the data's values"), FIXED, DERIVED] = None
    with_masks: Annotated[bool, FIXED, IN_PIXELS] = False
    """Learn to draw each image together with its mask, such as 1_mask.png beside 1.png."""
    fit: Annotated[Literal["crop", "pad", "centre"], FIXED] = "crop"
    """What to do with images of another aspect ratio. centre pads, and enlarges none."""
    crops: Annotated[bool | None, FIXED] = None
    """Train on random crops of --image-size at the pictures' own resolution, and not on whole resized ones. The model
    can then draw any size. Default: on if inputs are derived by --condition, unless there is a --vae."""
    largest_side: Annotated[PositiveInt | None, FIXED] = None
    """With crops: first shrink any picture whose longer side is over this."""
    pixel_art: Annotated[bool | None, FIXED] = None
    """Keep every pixel and any transparency, and take the recipe for sprites. Default: on if the images are small and
    have few colours."""
    background: Annotated[str, AfterValidator(_parse_colour), FIXED] = "#ffffff"
    """Behind transparency and padding: a name or #rrggbb."""
    resize_filter: Annotated[ResizeFilter, FIXED] = "bicubic"
    """nearest keeps the colours and edges of pixel art. auto, the default for pairs, takes it for label maps."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """Channels, height and width of what a model draws. Any mask is the last channel."""
        return self.channels + self.with_masks, *self.image_size

    @property
    def shown_channels(self) -> int:
        return shown_channels(self.channels, bands=bool(self.bands))

    @property
    def pixels(self) -> int:
        return math.prod(self.image_size)

    @property
    def side(self) -> float:
        """The side of a square with as many pixels."""
        return math.sqrt(self.pixels)


class SourceOptions(Section):
    """How files become examples: which of them are read, and with what values, labels, captions and splits."""

    value_range: Annotated[ValueRange | None, FIXED] = None
    """The values of black and white in arrays and in grey files of over 8 bits, as in --value-range=-1000,400.
    Default: one range that suits the whole set."""
    use_images: Literal["auto", "all", "listed", "masks"] = "auto"
    """auto passes over masks, thumbnails, previews and other trainers' files. listed takes only the images that have a
    row of metadata, and masks only the masks."""
    array_layout: Literal["nhw", "hwc", "chw", "nhwc", "nchw"] | None = None
    """The order of an array's dimensions: n for images, then height, width and channels. Default: by its shape."""
    splits: bool = True
    """Take names such as train and test for splits. With --no-splits they are ordinary folders and files."""
    train_split: Names | None = None
    """The splits to train on, as A,B. Default: those named like train."""
    val_split: Names | None = None
    """The splits to hold out, as A,B. Default: those named like test, val, dev or eval."""
    hf_config: str | None = None
    """Which config to read of an hf: dataset that has several."""
    metadata: PathText | None = None
    """The one table of labels or captions to read, or none. Default: every table that describes the images."""
    image_column: str | None = None
    """In metadata files, tables and .npz files: the images or their names. Default: file_name, image or the like."""
    label_column: str | None = None
    """In metadata files and tables. Default: label, class or category."""
    caption_column: str | None = None
    """In metadata files and tables. Default: text, caption or prompt."""
    condition_column: Annotated[str | None, ONE_SOURCE_OF_INPUTS] = None
    """In metadata files, tables and .npz files: the input of each image, for image to image."""
    group_by: Annotated[str | None, Field(min_length=1), FIXED] = None
    """Images of one patient, video or scene stay on one side of the split, and count as one for privacy. Give a
    column of the data's tables, or a regular expression for the part of their paths that they share."""
    caption_lines: Literal["join", "first", "random"] = "join"
    """What to take of a caption file that has several lines. random draws one each time that the image is seen."""
    text_encoding: Encoding | None = None
    """Of captions and tables, such as cp1252 or shift-jis. Default: UTF-8, or else it is detected and named."""
    delimiter: Annotated[str | None, FIXED, DERIVED] = None
    class_folders: Annotated[Names | None, FIXED, DERIVED] = None
    pair_names: Annotated[tuple[str, str] | None, FIXED, DERIVED] = None
    """These three have no flag. Only `as_detected` sets them, to read the data as a run did when it began."""
    splits_by_file: Annotated[bool, Field(title="how the images are ordered and split"), FIXED, DERIVED] = False
    """Order and split the images by their files' bytes, with no regard to their pixels or their groups."""

    @property
    def guesses_as_release_2(self) -> bool:
        """Runs up to then split by file, and stored nothing of what was detected. They keep that reader's guesses."""
        return self.splits_by_file


class Detected(Section):
    """What the reader chose where `SourceOptions` left a choice open. None is for no choice, or for several.

    It is kept apart from those settings, so that it never passes for the user's wish about other data.
    """

    use_images: Literal["auto", "all"] | None = None
    """all if no picture was passed over."""
    text_encoding: Encoding | None = None
    metadata: str | None = None
    delimiter: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    caption_column: str | None = None
    splits: bool | None = None
    train_split: Names | None = None
    val_split: Names | None = None
    pair_names: tuple[str, str] | None = None
    """Patterns of an image's path and of its input's, whose stars stand for the same."""
    value_ranges: dict[str, ValueRange] | None = None
    """Black and white, for each kind of value that had to be scaled."""


class ReadingOptions(SourceOptions, ImageOptions, _Location):
    """The images"""

    mask_data: DataLocation | None = None
    """The images' masks, for --with-masks, or as the holes of --condition mask. Default for --with-masks: in --data."""
    strict: bool = False
    """Refuse damaged files instead of skipping them."""
    cache_dir: Annotated[PathText | None, TRANSIENT] = None
    """Where decoded images are kept. Default: $DDPM_TRAINER_CACHE, else your cache folder."""
    detected: Annotated[Detected | None, Field(title="what was detected in the data"), FIXED, DERIVED] = None

    @property
    def source(self) -> SourceOptions:
        """How the files are read. --metadata is looked for inside the data first, and then where it is typed."""
        source, table = SourceOptions(**select(self.given(), SourceOptions)), self.metadata
        if table and table != NO_METADATA and Path(table).is_file() and not Path(self.data or "", table).is_file():
            return source.but(metadata=str(Path(table).absolute()))
        return source

    def as_detected(self, classes: tuple[str, ...]) -> "ReadingOptions":
        """Return these options with what was detected, and a run's `classes`, in place of each that has its default."""
        chosen = select(dict(self.detected or ()), SourceOptions) | {"class_folders": classes or None}
        defaults = SourceOptions()
        is_open = {key for key in chosen if getattr(self, key) == getattr(defaults, key)}
        return self.but(**{key: chosen[key] for key in is_open if chosen[key] is not None})

    def with_crops_settled(self, inputs: InputOptions | None, *, in_latents: bool = False) -> "ReadingOptions":
        """Return these options with `crops` on or off, and refuse what would be ignored."""
        is_derived = inputs is not None and inputs.task is not Task.PAIRS
        crops = is_derived and not in_latents if self.crops is None else self.crops
        if crops and inputs and in_latents:
            raise TrainerError("With input images, --crops cannot go with --vae, which encodes each whole image once.")
        if self.largest_side and not crops:
            raise TrainerError("--largest-side needs --crops.")
        return self.but(crops=crops)

    def refuse_stray_masks(self, inputs: InputOptions | None) -> None:
        task = inputs.task if inputs else Task.PAIRS
        if self.with_masks and task is not Task.PAIRS:
            raise TrainerError(
                "--with-masks draws masks, and cannot go with derived inputs. For holes, give --mask-data."
            )
        if self.mask_data and not self.with_masks and task is not Task.INPAINT:
            raise TrainerError("--mask-data needs --with-masks or --condition mask.")

    def for_other_images(self) -> "ReadingOptions":
        """Return these options without the names that mean something only inside --data, for a second set of images."""
        update: dict[str, Any] = {"train_split": None, "val_split": None, "hf_config": None, "detected": None}
        update |= {"pair_names": None}
        if self.metadata != NO_METADATA:
            update["metadata"] = None
        if self.use_images == "listed":
            update["use_images"] = "auto"
        return self.model_copy(update=update)


class UsageOptions(Section):
    """How the images are used"""

    class_conditional: Annotated[bool, FIXED] = False
    """Learn to draw each class on request. Labels come from subfolders or metadata."""
    class_repeats: Annotated[int, Field(ge=1, le=1000), FIXED, Needs("class_conditional")] = 4
    """Balance the classes: an epoch repeats a rare class until it is about as common as the largest, but at most this
    many times, since a few images that are seen too often get copied. 1 is no balancing."""
    flip: Annotated[bool, FIXED] = False
    """Mirror half of the examples left to right."""
    shift: Annotated[NonNegativeInt, FIXED, IN_PIXELS] = 0
    """Move each example by up to this many pixels each way."""
    held_out: Annotated[float | None, Field(ge=0, lt=1), FIXED] = None
    """The share kept for validation. Default: 2%, but about 10 images at least and 1,000 at most, and never over 10%.
    There is none from under 50 images or beside a test split. Image to image holds out about 16, from 20 pairs up."""
    val_data: PathText | None = None
    """Separate images for validation."""
    fingerprint: Annotated[str, Field(title="the data (images were added, removed or altered)"), FIXED, DERIVED] = AUTO
    """A hash of what the model is shown in training."""
    classes: Annotated[tuple[str, ...], Field(title="the data's classes"), FIXED, DERIVED] = ()
    """Empty unless the run is class-conditional."""


@dataclass(frozen=True)
class DataSpec:
    """The settings of a run's data once it has been read, with what was found in it."""

    reading: ReadingOptions
    usage: UsageOptions
    inputs: InputOptions | None

    def stored(self) -> FlatSettings:
        return self.reading.stored() | self.usage.stored() | (self.inputs.stored() if self.inputs else {})


def resolve_held_out_share(usage: UsageOptions, images: int, *, has_own_split: bool, has_inputs: bool) -> float:
    """Return the share of the images to keep for validation."""
    if usage.held_out is not None:
        return usage.held_out
    if has_own_split or usage.val_data:
        return 0.0
    if has_inputs and _FEWEST_PAIRS_TO_HOLD_OUT_FROM <= images < _HELD_OUT_PAIRS / _HELD_OUT_SHARE:
        return min(_LARGEST_SHARE_OF_PAIRS, _HELD_OUT_PAIRS / images)
    if images < _FEWEST_TO_HOLD_OUT_FROM:
        return 0.0
    if images < _FEWEST_HELD_OUT / _HELD_OUT_SHARE:
        return min(_LARGEST_HELD_OUT_SHARE, _FEWEST_HELD_OUT / images)
    return min(_HELD_OUT_SHARE, _MOST_HELD_OUT / images)


def largest_default_share(*, has_inputs: bool) -> float:
    return _LARGEST_SHARE_OF_PAIRS if has_inputs else _LARGEST_HELD_OUT_SHARE
