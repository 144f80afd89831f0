"""Opening an image file of any common kind as a viewer would show it."""

import io
import multiprocessing
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from ddpm_trainer.data.entries import Unusable, suffix_of
from ddpm_trainer.data.images.value_ranges import to_bytes, value_range
from ddpm_trainer.errors import first_line

MOST_PIXELS = 2**28  # 16,384 squared; the largest phone sensors have 200 million

# Named, because Pillow would also hand EPS to Ghostscript, and would take some text files for images.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "ICO", "PSD", "QOI", "DDS")
_WITHOUT_A_SIGNATURE = {".tga": "TGA", ".pcx": "PCX"}
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_HEIC_BRAND_BYTES = slice(4, 12)
_EXIF_ORIENTATIONS = range(1, 9)
_TIFF_WHITE_IS_ZERO = 0  # a PhotometricInterpretation

_GIANT_PIXELS = MOST_PIXELS // 4
_one_giant_at_a_time = multiprocessing.Lock()


class NotAnImage(Unusable):
    """The reason for a file that is in no format we read, as against a damaged image."""


@cache
def _formats() -> list[str]:
    """Return those of our formats that this installation of Pillow can open."""
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def reads_heic() -> bool:
    """Return whether the extra that decodes HEIC is installed."""
    return "HEIF" in _formats()


@contextmanager
def our_pillow_rules() -> Iterator[None]:
    """Limit an image's pixels, refuse cut files and silence warnings, inside the block.

    Pillow's switches are global, and other libraries flip them.
    """
    most_pixels_before = Image.MAX_IMAGE_PIXELS
    load_truncated_before = ImageFile.LOAD_TRUNCATED_IMAGES
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # it refuses at twice this
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = most_pixels_before
        ImageFile.LOAD_TRUNCATED_IMAGES = load_truncated_before


@contextmanager
def opened(file: IO[bytes], name: str) -> Iterator[Image.Image]:
    """Yield the image with only its header read.

    Whatever goes wrong inside the block becomes an `Unusable`: the reason to skip the file.
    """
    try:
        formats = _formats()
        if format_by_suffix := _WITHOUT_A_SIGNATURE.get(suffix_of(name)):
            formats = [*formats, format_by_suffix]
        with Image.open(file, formats=formats) as image:
            is_giant = image.width * image.height > _GIANT_PIXELS
            with _one_giant_at_a_time if is_giant else nullcontext():
                yield image
    except UnidentifiedImageError:
        file.seek(0)
        head = file.read(_HEIC_BRAND_BYTES.stop)
        if head[_HEIC_BRAND_BYTES] in _HEIC_BRANDS and not reads_heic():
            raise Unusable("is HEIC, which needs an extra: pip install '.[heic]'") from None
        raise NotAnImage("is damaged, or not an image" if head else "is empty") from None
    except Image.DecompressionBombError:
        raise Unusable(f"is over the limit of {MOST_PIXELS:,} pixels") from None
    except Unusable:
        raise
    except Exception as error:  # decoders raise all sorts
        raise Unusable(f"is damaged: {first_line(error)}") from error


def orientation_of(image: Image.Image) -> int:
    """Return EXIF's orientation, from 1 (upright) to 8. Ask after loading, which turns a TIFF by itself."""
    with suppress(Exception):  # a viewer shows a picture whose EXIF is broken
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if orientation in _EXIF_ORIENTATIONS:
            return int(orientation)
    return 1


def is_on_its_side(orientation: int) -> bool:
    """Return whether an image of this EXIF orientation is stored with its width and height exchanged."""
    return orientation >= 5


def is_grey(image: Image.Image) -> bool:
    """Return whether the image is stored without colour. Ask before loading."""
    return image.mode in ("1", "L", "LA") or _is_deep_grey(image) or _png_raw_mode(image) == "LA;16B"


def load_eight_bit(image: Image.Image, file: IO[bytes]) -> Image.Image:
    """Decode the image into mode L, LA, RGB, RGBA or CMYK. An animation gives its first frame."""
    raw_mode = _png_raw_mode(image)
    image.load()
    # A PNG without an alpha channel may name one value that stands for transparent.
    clear_value: Any = image.info.get("transparency") if image.format == "PNG" else None
    if _is_deep_grey(image):
        values = np.asarray(image)
        black, white = _black_and_white(image, values)
        grey = Image.fromarray(to_bytes(values, black, white))
        return grey if clear_value is None else _with_alpha(grey, values != clear_value)
    if clear_value is not None and raw_mode in ("L;2", "L;4"):
        # Pillow stretches the pixels to 8 bits, and in some releases not the value that marks them as clear.
        bits = int(raw_mode.removeprefix("L;"))
        largest = 2**bits - 1
        if clear_value <= largest:
            clear_value *= 255 // largest
        return _with_alpha(image, np.asarray(image) != clear_value)
    if clear_value is not None and raw_mode == "RGB;16B":
        high_bytes = np.asarray(image).astype(np.uint16)
        values = (high_bytes << 8) | _low_bytes(file)
        return _with_alpha(image, (values != clear_value).any(axis=2))
    if image.has_transparency_data:
        return image if image.mode in ("LA", "RGBA") else image.convert("RGBA")
    if image.mode in ("L", "RGB", "CMYK"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def _is_deep_grey(image: Image.Image) -> bool:
    """Return whether the image is grey with more than 8 bits, as integers or floats."""
    return image.mode in ("I", "F") or image.mode.startswith("I;")


def _png_raw_mode(image: Any) -> str:
    """Return how a PNG stores its pixels, such as "L;4". It is "" for other formats, and after loading."""
    return image.tile[0].args if image.format == "PNG" and image.tile else ""


def _black_and_white(image: Any, values: np.ndarray) -> tuple[float, float]:
    """Return the values that stand for black and for white in a deep grey image."""
    if image.mode.startswith("I;16") and image.format == "TIFF":
        bits = image.tag_v2[ExifTags.Base.BitsPerSample][0]  # scanners write 12 bits, too
        largest = 2**bits - 1
        if image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO:
            return largest, 0
        return 0, largest
    if image.mode == "F" or image.format == "TIFF":
        return value_range(values)
    return 0, 2**16 - 1


def _low_bytes(file: IO[bytes]) -> np.ndarray:
    """Return the low byte of each value of a 16-bit RGB PNG.

    Pillow keeps the high byte. Told that the values are little-endian, it keeps the other.
    """
    file.seek(0)
    again = Image.open(io.BytesIO(file.read()), formats=["PNG"])
    again.tile = [again.tile[0]._replace(args="RGB;16L")]
    return np.asarray(again)


def _with_alpha(image: Image.Image, opaque: np.ndarray) -> Image.Image:
    """Add an alpha channel, from a boolean [height, width]."""
    alpha = Image.fromarray(opaque.astype(np.uint8) * 255)
    return Image.merge(f"{image.mode}A", [*image.split(), alpha])
