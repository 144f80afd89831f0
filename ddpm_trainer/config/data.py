"""Settings of the data: which images to read, at what size, and how to use them."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from PIL import ImageColor
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt

from ddpm_trainer.config.flat import FlatSettings, flatten, plain
from ddpm_trainer.config.section import DERIVED, FIXED, TRANSIENT, PathText, Section

_LARGEST_SIDE = 4096

_HELD_OUT_SHARE = 0.02
_MOST_HELD_OUT = 1000
_FEWEST_TO_HOLD_OUT_FROM = 500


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


Side = Annotated[int, Field(ge=1, le=_LARGEST_SIDE)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_parse_size)]
Channels = Annotated[Literal[1, 3, 4], BeforeValidator(lambda value: int(value) if value in ("1", "3", "4") else value)]


class ReadingOptions(Section):
    """The images"""

    data: PathText | None = None
    """A folder, archive, array or Parquet file, a pattern of them, hf:NAME, cifar10, mnist or fashion-mnist.
    Default: a small bundled set."""
    image_size: Annotated[Size | None, FIXED] = None
    """N or HxW. Default: the images' own if they have one size up to 64, else 64."""
    channels: Annotated[Channels | None, FIXED] = None
    """4 keeps transparency. Default: 1 if every image is grey, else 3."""
    fit: Annotated[Literal["crop", "pad"], FIXED] = "crop"
    """What to do with images of another aspect ratio."""
    background: Annotated[str, AfterValidator(_parse_colour), FIXED] = "#ffffff"
    """Behind transparency and padding: a name or #rrggbb."""
    label_column: str | None = None
    """In metadata files and tables. Default: label, class or category."""
    caption_column: str | None = None
    """In metadata files and tables. Default: text, caption or prompt."""
    strict: bool = False
    """Refuse damaged files instead of skipping them."""
    cache_dir: Annotated[PathText | None, TRANSIENT] = None
    """Where decoded images are kept. Default: $DDPM_TRAINER_CACHE, else your cache folder."""


class UsageOptions(Section):
    """How the images are used"""

    class_conditional: Annotated[bool, FIXED] = False
    """Learn to draw each class on request. Labels come from subfolders or metadata."""
    flip: Annotated[bool, FIXED] = False
    """Mirror half of the examples left to right."""
    shift: Annotated[NonNegativeInt, FIXED] = 0
    """Move each example by up to this many pixels each way."""
    held_out: Annotated[float | None, Field(ge=0, lt=1), FIXED] = None
    """The share kept for validation. Default: 2%, up to 1,000 images; none from under 500 or beside a test split."""
    val_data: PathText | None = None
    """Separate images for validation."""
    fingerprint: Annotated[
        str | None, Field(title="the data (images were added, removed or altered)"), FIXED, DERIVED
    ] = None
    classes: Annotated[tuple[str, ...], Field(title="the data's classes"), FIXED, DERIVED] = ()


@dataclass(frozen=True)
class ImageSpec:
    """The form of a model's images, and how a picture of another form is brought to it."""

    image_size: tuple[int, int]
    """Height and width, in pixels."""
    channels: int
    fit: str
    background: str

    @property
    def shape(self) -> tuple[int, int, int]:
        """Channels, height and width."""
        return self.channels, *self.image_size

    @property
    def pixels(self) -> int:
        return math.prod(self.image_size)

    @property
    def side(self) -> float:
        """The side of a square with as many pixels."""
        return math.sqrt(self.pixels)


@dataclass(frozen=True)
class AugmentSpec:
    """How each training example is varied."""

    flip: bool
    shift: int


@dataclass(frozen=True)
class DataSpec:
    """A run's data, once it has been read."""

    location: str | None
    """None is the bundled set."""
    image: ImageSpec
    label_column: str | None
    caption_column: str | None
    strict: bool
    class_conditional: bool
    augment: AugmentSpec
    held_out_share: float
    val_location: str | None
    fingerprint: str
    """A hash of what the model is shown in training."""
    classes: tuple[str, ...]
    """Empty unless the run is class-conditional."""

    def to_flat(self) -> FlatSettings:
        return plain(
            data=self.location,
            **flatten(self.image),
            label_column=self.label_column,
            caption_column=self.caption_column,
            strict=self.strict,
            class_conditional=self.class_conditional,
            **flatten(self.augment),
            held_out=self.held_out_share,
            val_data=self.val_location,
            fingerprint=self.fingerprint,
            classes=self.classes,
        )


def resolve_image(reading: ReadingOptions) -> ImageSpec:
    """Return the form of the images, from options in which the size and the channels have been settled."""
    if reading.image_size is None or reading.channels is None:
        raise ValueError("the size and the channels come from the data, which has not been read")
    return ImageSpec(reading.image_size, reading.channels, reading.fit, reading.background)


def resolve_held_out_share(usage: UsageOptions, images: int, *, has_own_split: bool) -> float:
    """Return the share of the images to keep for validation."""
    if usage.held_out is not None:
        return usage.held_out
    if has_own_split or usage.val_data or images < _FEWEST_TO_HOLD_OUT_FROM:
        return 0.0
    return min(_HELD_OUT_SHARE, _MOST_HELD_OUT / images)
