"""The true values of an array, or of a PNG or TIFF file with over 8 bits or with channels that are no colours."""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageColor

from ddpm_trainer.config.data import MOST_CHANNELS, PICTURE_CHANNELS
from ddpm_trainer.config.inputs import WHITE
from ddpm_trainer.data.entries import Entry, Extent, Unusable, blaming_the_file
from ddpm_trainer.data.images.decode import (
    MOST_PIXELS,
    array_of,
    declared_bits,
    is_deep_grey,
    is_grey,
    load_eight_bit,
    low_bytes,
    opened,
    orientation_of,
    png_raw_mode,
    white_is_zero,
)
from ddpm_trainer.data.images.value_ranges import Range, ValueRanges, extent_of

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_LUMA = (0.299, 0.587, 0.114)  # as in core/images.py, whose torch the decoding processes are spared
_DEEP_PNG_CHANNELS = {"RGB;16B": 3, "RGBA;16B": 4}

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # a file's fault is told once, as its reason


class Measurements(NamedTuple):
    """Such a file, with only its header read."""

    shape: tuple[int, int, int]
    """Height, width and channels."""
    suffix: str
    is_deep: bool
    are_bands: bool
    """If not, the channels are grey, RGB or RGBA."""
    bits: int | None
    """The depth that the file declares for unsigned values."""
    load: Callable[[], tuple[np.ndarray, int]]
    """Returns the values, and their EXIF orientation."""


class Depth(NamedTuple):
    """What kind of values an image has."""

    channels: int
    bits: int = 8
    are_bands: bool = False


class Values(NamedTuple):
    """An image as the numbers that its file or its array holds."""

    values: np.ndarray
    """[height, width, channels]."""
    ends: Range
    suffix: str
    orientation: int = 1
    are_bands: bool = False
    extent: Extent | None = None


def depth_of(entry: Entry) -> Depth:
    """Return what an entry's header says. Four channels of deep integers are bands: no such array has transparency."""
    if isinstance(array := entry.content, np.ndarray):
        channels, is_deep = array.shape[2], array.dtype not in (np.uint8, np.bool_)
        has_no_alpha = channels == 4 and array.dtype.kind != "f" and max(entry.ends) > WHITE
        return Depth(channels, 16 if is_deep else 8, channels not in PICTURE_CHANNELS or has_no_alpha)
    with open_content(entry) as file:
        with measurements_in(file, entry.name) as found:
            if found:
                return Depth(found.shape[2], 16 if found.is_deep else 8, found.are_bands)
        with opened(file, entry.name) as image:
            return Depth(4 if image.has_transparency_data else 1 if is_grey(image) else 3)


def values_of(entry: Entry, ranges: ValueRanges) -> Values:
    """Return the numbers in any entry, an ordinary picture included."""
    if isinstance(array := entry.content, np.ndarray):
        return Values(array, entry.ends, ".npy", are_bands=array.shape[2] not in PICTURE_CHANNELS)
    with open_content(entry) as file:
        with measurements_in(file, entry.name) as found:
            if found:
                values, orientation = found.load()
                extent = extent_of(values, found.bits)
                ends = ranges.range_of(extent) if extent else (0, WHITE)
                return Values(values, ends, found.suffix, orientation, found.are_bands, extent)
        with opened(file, entry.name) as image:
            values = array_of(load_eight_bit(image, file, ranges)[0])
            return Values(values, (0, WHITE), ".tif", orientation_of(image))


def with_channels(unit: np.ndarray, channels: int, background: str) -> np.ndarray:
    """Return grey, RGB or RGBA in 0..1 as another of the three."""
    colours = np.broadcast_to(unit[..., :3], (*unit.shape[:2], 3))
    if unit.shape[2] == 4:
        colours = colours * unit[..., 3:] + (1 - unit[..., 3:]) * ImageColor.getrgb(background) / WHITE
    as_target = {1: [colours @ _LUMA], 3: [colours], 4: [colours, np.ones(unit.shape[:2])]}
    return np.dstack(as_target[channels]).astype(np.float32)


@contextmanager
def open_content(entry: Entry) -> Iterator[IO[bytes]]:
    """Yield an entry's content as a binary file, or raise `Unusable`."""
    if isinstance(entry.content, Unusable):
        raise entry.content
    with blaming_the_file(entry.name, "cannot be opened"):
        file = entry.content.open("rb") if isinstance(entry.content, Path) else io.BytesIO(bytes(entry.content))
    with file:
        yield file


def is_tiff(file: IO[bytes]) -> bool:
    head = file.read(4)
    file.seek(0)
    return head in _TIFF_SIGNATURES


@contextmanager
def measurements_in(file: IO[bytes], name: str) -> Iterator[Measurements | None]:
    """Yield None for an ordinary picture. A photograph with a colour profile is one at any depth."""
    with ExitStack() as held:
        found = None
        if is_tiff(file):
            with suppress(Unusable), blaming_the_file(name, "is left to Pillow", (Exception,)):
                found = _of_tiff(held.enter_context(tifffile.TiffFile(file)), name)
        if not found:
            file.seek(0)
            found = _of_pillow(held.enter_context(opened(file, name)), file)
        if found and (found.shape[2] > MOST_CHANNELS or found.shape[0] * found.shape[1] > MOST_PIXELS):
            raise Unusable(f"is over the limit of {MOST_CHANNELS} channels or of {MOST_PIXELS:,} pixels")
        yield found
    file.seek(0)


def _of_tiff(tiff: Any, name: str) -> Measurements | None:
    """Return the TIFF files that Pillow does not open, or opens with some of their bits or channels only."""
    page, series = tiff.pages.first, tiff.series[0]
    # Channels may also be pages: in ImageJ's and OME's files, and where an array was saved as it is.
    is_whole_series = series.ndim == 3 and (series.kind == "shaped" or "C" in series.axes)
    source = series if is_whole_series else page
    if source.ndim != 3:
        return None
    axis = source.axes.index("S") if "S" in source.axes else int(np.argmin(source.shape))
    height, width = (side for place, side in enumerate(source.shape) if place != axis)
    channels, is_deep = source.shape[axis], source.dtype.itemsize > 1
    has_alpha = any(page.extrasamples)  # 0 is a channel of no stated meaning
    colours = {tifffile.PHOTOMETRIC.MINISBLACK: 1, tifffile.PHOTOMETRIC.SEPARATED: 4}.get(page.photometric, 3)
    is_picture = channels <= colours + has_alpha
    if is_picture and (not is_deep or colours != 3 or "InterColorProfile" in page.tags):
        return None
    if is_picture and page.compression not in tifffile.TIFF.DECOMPRESSORS:  # Pillow gives 8 bits of it
        return None

    def load() -> tuple[np.ndarray, int]:
        with blaming_the_file(name, "cannot be read as TIFF", (Exception,)):
            return np.moveaxis(source.asarray(maxworkers=1), axis, 2), int(page.tags.valueof("Orientation", 1))

    bits = page.bitspersample if source.dtype == np.uint16 else None
    return Measurements((height, width, channels), ".tif", is_deep, not is_picture, bits, load)


def _of_pillow(image: Image.Image, file: IO[bytes]) -> Measurements | None:
    raw_mode, suffix = png_raw_mode(image), ".tif" if image.format == "TIFF" or image.mode == "F" else ".png"
    channels = 1 if is_deep_grey(image) else _DEEP_PNG_CHANNELS.get(raw_mode)
    if not channels or "transparency" in image.info or (channels > 1 and "icc_profile" in image.info):
        return None
    bits = declared_bits(image) if channels == 1 else 16

    def load() -> tuple[np.ndarray, int]:
        values = array_of(image)
        if channels > 1:
            values = values.astype(np.uint16) << 8 | low_bytes(file, raw_mode)
        if bits and white_is_zero(image):
            values = 2**bits - 1 - values
        if image.mode == "I" and getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (16,):
            values = values.astype(np.int16)  # which Pillow has widened
        return values.astype(np.uint16) if bits else values, orientation_of(image)

    return Measurements(
        (image.height, image.width, channels), suffix, is_deep=True, are_bands=False, bits=bits, load=load
    )
