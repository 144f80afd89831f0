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
_one_giant_at_a_time = multiprocessing.Lock()


class NotAnImage(Unusable):
    pass


@cache
def _formats() -> list[str]:
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def reads_heic() -> bool:
    return "HEIF" in _formats()


@contextmanager
def our_pillow_rules() -> Iterator[None]:
    """Pillow's switches are global, and other libraries flip them."""
    before = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = MOST_PIXELS // 2, False  # it refuses at twice this
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = before


@contextmanager
def opened(file: IO[bytes], name: str) -> Iterator[Image.Image]:
    """Reads only the header. Whatever goes wrong inside the block becomes the reason to skip the file."""
    try:
        formats = _formats() + [kind for suffix, kind in _WITHOUT_A_SIGNATURE.items() if suffix == suffix_of(name)]
        with (
            Image.open(file, formats=formats) as image,
            _one_giant_at_a_time if image.width * image.height > MOST_PIXELS // 4 else nullcontext(),
        ):
            yield image
    except UnidentifiedImageError:
        file.seek(0)
        head = file.read(12)
        if head[4:] in _HEIC_BRANDS and not reads_heic():
            raise Unusable("is HEIC, which needs an extra: pip install '.[heic]'") from None
        raise NotAnImage("is damaged, or not an image" if head else "is empty") from None
    except Image.DecompressionBombError:
        raise Unusable(f"is over the limit of {MOST_PIXELS:,} pixels") from None
    except Unusable:
        raise
    except Exception as error:  # decoders raise all sorts
        raise Unusable(f"is damaged: {first_line(error)}") from error


def orientation_of(image: Image.Image) -> int:
    """EXIF's 1 to 8. From 5 up, width and height are exchanged. Ask after loading, which turns a TIFF by itself."""
    with suppress(Exception):  # a viewer shows a picture whose EXIF is broken
        if (orientation := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(1, 9):
            return int(orientation)
    return 1


def is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA", "I", "F") or image.mode.startswith("I;") or _raw_mode(image) == "LA;16B"


def load_eight_bit(image: Image.Image, file: IO[bytes]) -> Image.Image:
    """In mode L, LA, RGB, RGBA or CMYK. Of an animation, the first frame."""
    raw_mode = _raw_mode(image)
    image.load()
    clear_value: Any = image.info.get("transparency") if image.format == "PNG" else None
    if image.mode in ("I", "F") or image.mode.startswith("I;"):
        values = np.asarray(image)
        grey = Image.fromarray(to_bytes(values, *_range_of(image, values)))
        return grey if clear_value is None else _with_alpha(grey, values != clear_value)
    if clear_value is not None and raw_mode in ("L;2", "L;4"):
        # Pillow stretches the pixels to 8 bits, and in some releases not the value that marks them as clear.
        largest = 2 ** int(raw_mode[2]) - 1
        return _with_alpha(image, np.asarray(image) != clear_value * (255 // largest if clear_value <= largest else 1))
    if clear_value is not None and raw_mode == "RGB;16B":
        values = np.asarray(image).astype(np.uint16) << 8 | _low_bytes(file)
        return _with_alpha(image, (values != clear_value).any(axis=2))
    if image.has_transparency_data:
        return image if image.mode in ("LA", "RGBA") else image.convert("RGBA")
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("L" if image.mode == "1" else "RGB")


def _raw_mode(image: Any) -> str:
    return image.tile[0].args if image.format == "PNG" and image.tile else ""


def _range_of(image: Any, values: np.ndarray) -> tuple[float, float]:
    if image.mode.startswith("I;16") and image.format == "TIFF":
        white = 2 ** image.tag_v2[ExifTags.Base.BitsPerSample][0] - 1  # scanners write 12 bits, too
        return (white, 0) if image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == 0 else (0, white)
    return (0, 65535) if image.mode != "F" and image.format != "TIFF" else value_range(values)


def _low_bytes(file: IO[bytes]) -> np.ndarray:
    """Pillow keeps the high byte of each 16-bit value. Told that they are little-endian, it keeps the other."""
    file.seek(0)
    again = Image.open(io.BytesIO(file.read()), formats=["PNG"])
    again.tile = [again.tile[0]._replace(args="RGB;16L")]
    return np.asarray(again)


def _with_alpha(image: Image.Image, opaque: np.ndarray) -> Image.Image:
    return Image.merge(f"{image.mode}A", [*image.split(), Image.fromarray(opaque.astype(np.uint8) * 255)])
