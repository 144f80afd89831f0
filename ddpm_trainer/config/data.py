import re
from typing import Annotated, Any, Literal

from PIL import ImageColor
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt

from ddpm_trainer.config.section import DERIVED, FIXED, TRANSIENT, PathText, Section


def _parse_size(value: Any) -> Any:
    if not isinstance(value, int | str):
        return value
    sides = re.split(r"\s*[xX,\u00d7]\s*", str(value).strip())
    if len(sides) > 2 or not all(side.lstrip("-").isdecimal() for side in sides):
        raise ValueError("write N or HEIGHTxWIDTH")
    return sides[0], sides[-1]


def _parse_colour(name: str) -> str:
    return "#{:02x}{:02x}{:02x}".format(*ImageColor.getrgb(name))


Side = Annotated[int, Field(ge=1, le=4096)]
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
