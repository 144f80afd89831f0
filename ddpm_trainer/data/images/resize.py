"""From one entry to the pixels that the model sees: upright, in sRGB, resized and never squashed."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageCms

from ddpm_trainer.data.entries import Entry, Extent, Unusable
from ddpm_trainer.data.images.decode import is_grey, is_on_its_side, load_eight_bit, opened, orientation_of
from ddpm_trainer.data.images.value_ranges import ValueRanges

# The turn that sets an image upright, by its EXIF orientation.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MODE_BY_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}
_OPAQUE = 255
_REDUCING_GAP = 4  # Pillow first shrinks by a whole factor, which is quick, to no less than this many times the size


@dataclass(frozen=True)
class Target:
    """The shape that every image is brought to, and how. The repr is hashed into the names of cached stores."""

    height: int
    width: int
    channels: int
    fit: str = "crop"
    """What is done about another aspect ratio: "crop" or "pad"."""
    background: str = "#ffffff"
    """The colour of padding, and of what lies behind transparency."""
    resize_filter: str = "bicubic"
    ranges: ValueRanges = field(default_factory=lambda: ValueRanges({}), repr=False, compare=False)
    """Black and white for grey files of over 8 bits. Where it knows none, each file is judged by itself."""


class Resized(NamedTuple):
    """One decoded image, with what is kept about its source."""

    pixels: np.ndarray
    """uint8 [height, width, channels]."""
    digest: int
    """63 bits of the source's hash, which unlike the pixels does not depend on Pillow's release."""
    source_size: tuple[int, int]
    """Height and width, upright."""
    extent: Extent | None = None
    """Of the source's values, if they had to be scaled."""
    lost_transparency: bool = False


def resize_entry(entry: Entry, target: Target) -> Resized:
    """Decode an entry and bring it to the target, or raise `Unusable`."""
    if isinstance(entry.content, np.ndarray):
        return _resize_array(entry.content, target)
    return _resize_file(entry, target)


def _resize_array(array: np.ndarray, target: Target) -> Resized:
    height, width, channels = array.shape
    digest = first_63_bits(hashlib.sha256(array.tobytes()).digest())
    lost_transparency = channels == 4 and target.channels != 4 and bool(array[..., 3].min() < _OPAQUE)
    if array.shape != (target.height, target.width, target.channels):
        image = Image.fromarray(array[..., 0] if channels == 1 else array)
        array = _to_pixels(_resize_upright(image, target, orientation=1), target)
    return Resized(array, digest, (height, width), lost_transparency=lost_transparency)


def _resize_file(entry: Entry, target: Target) -> Resized:
    with _open_content(entry) as file, opened(file, entry.name) as image:
        width, height = image.size  # before `draft` shrinks it
        # A JPEG decodes several times as fast at 1/2, 1/4 or 1/8. Twice the size leaves the filter enough.
        draft_side = 2 * max(target.height, target.width)
        image.draft(None, (draft_side, draft_side))
        eight_bit, extent = load_eight_bit(image, file, target.ranges)

        orientation = orientation_of(image)
        if image.format == "TIFF":  # loading has turned it
            width, height = image.size
        if is_on_its_side(orientation):
            width, height = height, width

        resized = _resize_upright(eight_bit, target, orientation)
        in_srgb = _to_srgb(resized, image.info.get("icc_profile"))
        pixels = _to_pixels(in_srgb, target)

        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]
    lost_transparency = target.channels != 4 and _has_transparency(resized)
    return Resized(pixels, first_63_bits(digest), (height, width), extent, lost_transparency)


def _has_transparency(image: Image.Image) -> bool:
    return image.mode in ("LA", "RGBA") and bool(np.asarray(image)[..., -1].min() < _OPAQUE)


def measure_entry(entry: Entry, exact_up_to: int) -> tuple[tuple[int, int], bool]:
    """Return an entry's (height, width), and whether it is grey.

    An image with a side over `exact_up_to` is judged by its header, and may be on its side.
    """
    if isinstance(entry.content, np.ndarray):
        height, width, channels = entry.content.shape
        return (height, width), channels == 1
    with _open_content(entry) as file, opened(file, entry.name) as image:
        grey = is_grey(image)
        if max(image.size) > exact_up_to or image.height == image.width:
            return (image.height, image.width), grey
        image.load()
        if is_on_its_side(orientation_of(image)):
            return (image.width, image.height), grey
        return (image.height, image.width), grey


@contextmanager
def _open_content(entry: Entry) -> Iterator[IO[bytes]]:
    """Yield an entry's content as a binary file, or raise `Unusable`."""
    if isinstance(entry.content, Unusable):
        raise entry.content
    try:
        file = entry.content.open("rb") if isinstance(entry.content, Path) else io.BytesIO(bytes(entry.content))
    except OSError as error:
        raise Unusable(f"cannot be opened: {error.strerror}") from error
    with file:
        yield file


def first_63_bits(digest: bytes) -> int:
    """Shorten a hash to an int64 that is not negative."""
    return int.from_bytes(digest[:8]) >> 1


def _resize_upright(image: Image.Image, target: Target, orientation: int) -> Image.Image:
    """Scale the image to fill the target, or for "pad" to fit inside it, and turn it upright.

    Turning it afterwards is cheaper, and is the same because the crop is central.
    """
    width, height = target.width, target.height
    if is_on_its_side(orientation):
        width, height = height, width
    scales = (width / image.width, height / image.height)
    if target.fit == "pad":
        scale = min(scales)
        width = max(1, round(image.width * scale))
        height = max(1, round(image.height * scale))
        box = None
    else:
        scale = max(scales)
        left = max(0.0, (image.width - width / scale) / 2)
        top = max(0.0, (image.height - height / scale) / 2)
        box = (left, top, image.width - left, image.height - top)
    resample = Image.Resampling[target.resize_filter.upper()]
    image = image.resize((width, height), resample, box, reducing_gap=_REDUCING_GAP)
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert a colour image from its ICC profile to sRGB. One that is grey or has no profile stays as it is."""
    if not isinstance(profile, bytes) or image.mode.startswith("L"):
        return image
    transform = _srgb_transform(profile, image.mode)
    return transform.apply(image) if transform else image


@lru_cache(maxsize=16)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from an ICC profile to sRGB. A broken profile gives None: a viewer ignores it too."""
    output_mode = "RGBA" if mode == "RGBA" else "RGB"
    shared_by_threads = ImageCms.Flags.NOCACHE
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(source, srgb, mode, output_mode, flags=shared_by_threads)
    except (OSError, ImageCms.PyCMSError):
        return None


def _to_pixels(image: Image.Image, target: Target) -> np.ndarray:
    """Return uint8 [height, width, channels]. A transparent or smaller image is centred on the background."""
    size = (target.width, target.height)
    if image.mode in ("LA", "RGBA") or image.size != size:
        background_alpha = "00" if target.channels == 4 else "ff"
        canvas = Image.new("RGBA", size, target.background + background_alpha)
        left = (target.width - image.width) // 2
        top = (target.height - image.height) // 2
        canvas.alpha_composite(image.convert("RGBA"), (left, top))
        image = canvas
    image = image.convert(_MODE_BY_CHANNELS[target.channels])
    return np.asarray(image).reshape(target.height, target.width, target.channels)
