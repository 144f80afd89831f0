"""From one entry to the pixels that the model sees: upright, in sRGB, resized and never squashed."""

import hashlib
import math
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image, ImageColor

from ddpm_trainer.config.data import PICTURE_CHANNELS
from ddpm_trainer.data.entries import Entry, Extent, Unusable
from ddpm_trainer.data.images.bucket_sizes import Size, nearest_bucket
from ddpm_trainer.data.images.decode import (
    NotAnImage,
    array_of,
    is_grey,
    is_on_its_side,
    load_eight_bit,
    opened,
    orientation_of,
    to_srgb,
)
from ddpm_trainer.data.images.label_maps import filter_for, resized_by
from ddpm_trainer.data.images.masks import marked_in
from ddpm_trainer.data.images.measurements import (
    depth_of,
    is_tiff,
    measurements_in,
    open_content,
    values_of,
    with_channels,
)
from ddpm_trainer.data.images.value_ranges import ValueRanges, to_bytes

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

_FAINTEST_COLOUR = 12  # of 255, between a pixel's channels; JPEG leaves less than this in a grey picture


@dataclass(frozen=True)
class Cut:
    """What is kept of each file. By default that is its middle, resized."""

    half: str | None = None
    """Of a side-by-side pair: left or right."""
    whole: bool = False
    """Keep all of it at its own resolution, to take crops from."""
    largest_side: int | None = None
    """A longer side than this is shrunk to it, in what is kept whole."""
    buckets: tuple[Size, ...] = ()
    """In place of all of it, keep its middle at the one of these sizes that is nearest to its shape."""
    is_mask: bool = False
    """Keep what it marks, as one channel that is white there. See masks.py."""


@dataclass(frozen=True)
class Target:
    """The shape that every image is brought to, and how. The repr is hashed into the names of cached stores."""

    height: int
    width: int
    channels: int
    fit: str = "crop"
    """What is done about another aspect ratio: "crop", "pad" or "centre"."""
    background: str = "#ffffff"
    """The colour of padding, and of what lies behind transparency."""
    resize_filter: str = "bicubic"
    cut: Cut = field(default_factory=Cut)
    bits: int = 8
    bands: bool = False
    """Whether the channels are measurements, of which every image must have as many."""
    ranges: ValueRanges = field(default_factory=lambda: ValueRanges({}), repr=False, compare=False)
    """Black and white for files of over 8 bits. Where it knows none, each file is judged by itself."""


class Resized(NamedTuple):
    """One decoded image, with what is kept about its source."""

    pixels: np.ndarray
    """uint8 or uint16 [height, width, channels]."""
    digest: int
    """63 bits of the hash of its file, or of its array."""
    source_size: tuple[int, int]
    """Height and width, upright."""
    extent: Extent | None = None
    """Of the source's values, if they had to be scaled."""
    lost_transparency: bool = False
    whole: np.ndarray | None = None
    """The image at its bucket's size, or else all of it, if the target keeps that and `pixels` is a crop of it."""
    kept_colours: bool = False
    """Whether it was taken for a label map, and resized by nearest neighbours."""
    lost_colour: bool = False
    own_form: tuple[str, str, float, float] | None = None
    """The suffix, the type, black and white, if it was no ordinary picture and is not kept as one."""


def resize_entry(entry: Entry, target: Target) -> Resized:
    """Decode an entry and bring it to the target, or raise `Unusable`."""
    if target.cut.is_mask:
        return _resize_mask(entry, target)
    keeps_values = target.bits > 8 or target.bands
    if isinstance(entry.content, np.ndarray):
        if keeps_values or entry.content.shape[2] not in PICTURE_CHANNELS:
            return _resize_values(entry, target)
        return _resize_array(entry, entry.content, target)
    if target.bands or (keeps_values and depth_of(entry).bits > 8):
        return _resize_values(entry, target)
    try:
        return _resize_file(entry, target)
    except NotAnImage:  # to Pillow, which opens no TIFF file of bands or of floats in colour
        return _resize_values(entry, target)


def _resize_values(entry: Entry, target: Target) -> Resized:
    """Resize each channel by itself, as floats in 0..1."""
    source = values_of(entry, target.ranges)
    values, (black, white), digest = source.values, source.ends, digest_of(source.values.tobytes())
    if values.shape[2] != target.channels and (target.bands or source.are_bands):
        raise Unusable(f"has {values.shape[2]} channel(s), and the images are read with {target.channels}")
    is_own_form = (target.bits > 8 and values.itemsize > 1) or (target.bands and values.dtype != bool)
    facts: dict[str, Any] = {
        "extent": source.extent,
        "own_form": (source.suffix, values.dtype.name, black, white) if is_own_form else None,
    }
    if _needs_no_resizing(values, entry, target) and source.orientation == 1:
        return Resized(to_bytes(values, black, white, target.bits), digest, values.shape[:2])._replace(**facts)

    unit = ((values.astype(np.float32) - black) / np.float32(white - black)).clip(0, 1)
    if unit.shape[2] != target.channels:
        facts["lost_transparency"] = unit.shape[2] == 4 and bool(unit[..., 3].min() < 1)
        facts["lost_colour"] = target.channels == 1 and _has_colour(_OPAQUE * unit)
        unit = with_channels(unit, target.channels, target.background)
    has_colours = target.channels > 1 and not target.bands
    backgrounds = [*ImageColor.getrgb(target.background), 0]
    planes = []
    for channel in range(target.channels):
        background = "#" + f"{backgrounds[channel]:02x}" * 3 if has_colours else target.background
        plane = _Decoded(Image.fromarray(unit[..., channel]), source.orientation, None, digest)
        planes.append(_resize_image(plane, entry, replace(target, channels=1, background=background)))
    whole = None if planes[0].whole is None else np.dstack([plane.whole for plane in planes])  # type: ignore[misc]
    return planes[0]._replace(pixels=np.dstack([plane.pixels for plane in planes]), whole=whole, **facts)


def _has_colour(pixels: np.ndarray) -> bool:
    return bool(np.ptp(np.atleast_3d(pixels)[..., :3], axis=2).max() > _FAINTEST_COLOUR)


def _needs_no_resizing(array: np.ndarray, entry: Entry, target: Target) -> bool:
    has_the_shape = array.shape == (target.height, target.width, target.channels)
    return has_the_shape and _is_plain(entry, target) and not target.cut.buckets


def _resize_mask(entry: Entry, target: Target) -> Resized:
    if isinstance(entry.content, np.ndarray):
        values, orientation = entry.content, 1
    else:
        with open_content(entry) as file, opened(file, entry.name) as image:
            is_deep = image.mode.startswith(("I", "F"))  # where scaling to bytes would lose class numbers
            values = array_of(image if is_deep else load_eight_bit(image, file, target.ranges)[0])
            orientation = orientation_of(image)
    has_alpha = values.shape[2] in (2, 4) and values.dtype == np.uint8
    marked = marked_in(values[..., :-1], values[..., -1]) if has_alpha else marked_in(values)
    decoded = _Decoded(Image.fromarray(marked), orientation, None, digest_of(marked.tobytes()))
    return _resize_image(decoded, entry, replace(target, background="#000000", resize_filter="box"))


def _resize_array(entry: Entry, array: np.ndarray, target: Target) -> Resized:
    array = array if array.dtype == np.uint8 else to_bytes(array, *entry.ends)
    height, width, channels = array.shape
    digest = digest_of(array.tobytes())
    lost_transparency = channels == 4 and target.channels != 4 and bool(array[..., 3].min() < _OPAQUE)
    if _needs_no_resizing(array, entry, target):
        return Resized(array, digest, (height, width))
    image = Image.fromarray(array[..., 0] if channels == 1 else array)
    resized = _resize_image(_Decoded(image, 1, None, digest), entry, target)
    return resized._replace(lost_transparency=lost_transparency)


def _resize_file(entry: Entry, target: Target) -> Resized:
    with open_content(entry) as file, opened(file, entry.name) as image:
        width, height = full_size = image.size
        if _is_plain(entry, target):
            # A JPEG decodes several times as fast at 1/2, 1/4 or 1/8. Twice the size leaves the filter enough.
            draft_side = 2 * max(target.height, target.width)
            image.draft(None, (draft_side, draft_side))
        was_drafted = image.size != full_size
        eight_bit, extent = load_eight_bit(image, file, target.ranges)
        orientation = orientation_of(image)

        file.seek(0)
        digest = digest_of(file)
        resized = _resize_image(_Decoded(eight_bit, orientation, image.info.get("icc_profile"), digest), entry, target)
    if was_drafted:
        resized = resized._replace(source_size=(width, height) if is_on_its_side(orientation) else (height, width))
    return resized._replace(extent=extent)


def _is_plain(entry: Entry, target: Target) -> bool:
    """Return whether only the middle of the image is wanted, as it is."""
    return not (target.cut.half or target.cut.whole or entry.frame)


class _Decoded(NamedTuple):
    """An image in 8 bits, or one channel as floats in 0..1, as it is stored."""

    image: Image.Image
    orientation: int
    profile: bytes | None
    digest: int


def _resize_image(decoded: _Decoded, entry: Entry, target: Target) -> Resized:
    image, orientation = decoded.image, decoded.orientation
    if not _is_plain(entry, target):
        image, orientation = _half_of(_upright(image, orientation), target.cut.half), 1
    source_size = (image.width, image.height) if is_on_its_side(orientation) else (image.height, image.width)
    sides = _size_of_whole(image, target) if target.cut.whole else (target.width, target.height)
    resample = filter_for(image, target.resize_filter, min(image.size) / min(sides))
    if entry.frame:
        image = resized_by(resample, image, entry.frame[::-1])

    if target.cut.whole:
        resized = resized_by(resample, image, _size_of_whole(image, target), gap=_REDUCING_GAP)
        whole = _to_pixels(
            to_srgb(resized, decoded.profile), replace(target, height=resized.height, width=resized.width)
        )
        top, left = (resized.height - target.height) // 2, (resized.width - target.width) // 2
        pixels = whole[top : top + target.height, left : left + target.width]
    else:
        resized = _resize_upright(image, target, orientation, resample)
        whole, pixels = None, _to_pixels(to_srgb(resized, decoded.profile), target)
    if target.cut.buckets:
        height, width = nearest_bucket(source_size, target.cut.buckets)
        bucket = replace(target, height=height, width=width)
        whole = _to_pixels(to_srgb(_resize_upright(image, bucket, orientation, resample), decoded.profile), bucket)
    return Resized(
        pixels,
        decoded.digest,
        source_size,
        lost_transparency=target.channels != 4 and _has_transparency(resized),
        whole=whole,
        kept_colours=resample != target.resize_filter and resample != "bicubic" and resized.size != image.size,
        lost_colour=target.channels == 1 and resized.mode in ("RGB", "RGBA") and _has_colour(np.asarray(resized)),
    )


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def _half_of(image: Image.Image, half: str | None) -> Image.Image:
    """Return one half of a side-by-side pair. An odd column in the middle is in neither."""
    if half is None:
        return image
    width = image.width // 2
    if not width:
        raise Unusable("is too narrow to be a side-by-side pair")
    left = 0 if half == "left" else image.width - width
    return image.crop((left, 0, left + width, image.height))


def _size_of_whole(image: Image.Image, target: Target) -> tuple[int, int]:
    """Return the width and height at which to keep an image: its own, if that is within the limit and holds a crop."""
    within_limit = min(1.0, (target.cut.largest_side or math.inf) / max(image.size))
    scale = max(within_limit, target.width / image.width, target.height / image.height)
    return max(target.width, round(scale * image.width)), max(target.height, round(scale * image.height))


def _has_transparency(image: Image.Image) -> bool:
    return image.mode in ("LA", "RGBA") and bool(np.asarray(image)[..., -1].min() < _OPAQUE)


def measure_entry(entry: Entry, exact_up_to: int) -> tuple[tuple[int, int], bool]:
    """Return an entry's (height, width), and whether it is grey.

    An image with a side over `exact_up_to` is judged by its header, and may be on its side.
    """
    if isinstance(entry.content, np.ndarray):
        height, width, channels = entry.content.shape
        return (height, width), channels == 1
    with open_content(entry) as file:
        with measurements_in(file, entry.name) if is_tiff(file) else nullcontext() as found:
            if found and found.shape[2] > 1:
                return found.shape[:2], False
        return _measure_picture(file, entry.name, exact_up_to)


def _measure_picture(file: IO[bytes], name: str, exact_up_to: int) -> tuple[tuple[int, int], bool]:
    with opened(file, name) as image:
        grey = is_grey(image)
        if max(image.size) > exact_up_to or image.height == image.width:
            return (image.height, image.width), grey
        image.load()
        if is_on_its_side(orientation_of(image)):
            return (image.width, image.height), grey
        return (image.height, image.width), grey


def digest_of(content: bytes | IO[bytes]) -> int:
    """Return the first 63 bits of the hash of some bytes or of a file, as an int64 that is not negative."""
    hashed = hashlib.sha256(content) if isinstance(content, bytes) else hashlib.file_digest(content, "sha256")  # type: ignore[call-overload]
    return int.from_bytes(hashed.digest()[:8]) >> 1


def _resize_upright(image: Image.Image, target: Target, orientation: int, resample: str) -> Image.Image:
    """Scale the image to fill the target, or for "pad" to fit inside it, and turn it upright.

    Turning it afterwards is cheaper, and is the same because the crop is central.
    """
    width, height = target.width, target.height
    if is_on_its_side(orientation):
        width, height = height, width
    scales = (width / image.width, height / image.height)
    if target.fit != "crop":
        scale = min(scales) if target.fit == "pad" else min(*scales, 1.0)
        width = max(1, round(image.width * scale))
        height = max(1, round(image.height * scale))
        box = None
    else:
        scale = max(scales)
        left = max(0.0, (image.width - width / scale) / 2)
        top = max(0.0, (image.height - height / scale) / 2)
        box = (left, top, image.width - left, image.height - top)
    return _upright(resized_by(resample, image, (width, height), box, _REDUCING_GAP), orientation)


def _to_pixels(image: Image.Image, target: Target) -> np.ndarray:
    """Return [height, width, channels] at the target's depth. A smaller image is centred on the background."""
    size = (target.width, target.height)
    left, top = (target.width - image.width) // 2, (target.height - image.height) // 2
    if image.mode == "F":
        canvas = Image.new("F", size, ImageColor.getcolor(target.background, "L") / _OPAQUE)  # type: ignore[operator]
        canvas.paste(image, (left, top))
        return to_bytes(array_of(canvas), 0, 1, target.bits)
    if image.mode in ("LA", "RGBA") or image.size != size:
        background_alpha = "00" if target.channels == 4 else "ff"
        canvas = Image.new("RGBA", size, target.background + background_alpha)
        canvas.alpha_composite(image.convert("RGBA"), (left, top))
        image = canvas
    image = image.convert(_MODE_BY_CHANNELS[target.channels])
    pixels = np.asarray(image).reshape(target.height, target.width, target.channels)
    return pixels if target.bits == 8 else to_bytes(pixels, 0, _OPAQUE, target.bits)
