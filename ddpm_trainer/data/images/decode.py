"""Opening an image file of any common kind as a viewer would show it, and naming the formats that are not read."""

import io
import multiprocessing
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, lru_cache
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, PngImagePlugin, UnidentifiedImageError

from ddpm_trainer.data.entries import Extent, Unusable, explaining_machine_faults, raise_machine_fault, suffix_of
from ddpm_trainer.data.images.value_ranges import ValueRanges, extent_of, to_bytes
from ddpm_trainer.errors import first_line

MOST_PIXELS = 2**28  # 16,384 squared; the largest phone sensors have 200 million

# Named, because Pillow would also hand EPS to Ghostscript, and would take some text files for images.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "ICO", "PSD", "QOI", "DDS")
_WITHOUT_A_SIGNATURE = {".tga": "TGA", ".pcx": "PCX"}
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_HEIC_BRAND_BYTES = slice(4, 12)
_EXIF_ORIENTATIONS = range(1, 9)
_TIFF_WHITE_IS_ZERO = 0  # a PhotometricInterpretation

_LONGEST_PNG_TEXT = 64 * 2**20  # bytes; an editor's history outgrows Pillow's limit of 1 MiB

_DECODING_BYTES = 12  # for each pixel, about the most that a codec takes beside the image
_GIANT_PIXELS = MOST_PIXELS // 4
_one_giant_at_a_time = multiprocessing.Lock()

HEAD_BYTES = 352
"""As much of a file as it takes to tell."""

_AS_PNG = "export the images as PNG"
_AS_ARRAY = "save the images as .npy with numpy.save"
_UNPACK = "unpack it first"

# The offset of a signature, the signature, the format and the way on.
_SIGNATURES = (
    (128, b"DICM", "DICOM", _AS_PNG),
    (344, b"n+1\0", "NIfTI", _AS_ARRAY),
    (0, b"NRRD000", "NRRD", _AS_ARRAY),
    (0, b"SIMPLE  =", "FITS", _AS_ARRAY),
    (0, b"MATLAB ", "MATLAB", _AS_ARRAY),
    (0, b"\x89HDF\r\n", "HDF5", _AS_ARRAY),
    (0, b"CDF\x01", "NetCDF", _AS_ARRAY),
    (16, b"\xde\xc0\xef\xbe", "LMDB", _AS_PNG),
    (0, b"%PDF-", "PDF", _AS_PNG),
    (4, b"ftyp", "video", "export its frames as PNG"),
    (8, b"AVI ", "video", "export its frames as PNG"),
    (0, b"\x1aE\xdf\xa3", "video", "export its frames as PNG"),
    (0, b"7z\xbc\xaf", "7z", _UNPACK),
    (0, b"Rar!", "RAR", _UNPACK),
    *(
        (0, bytes([0x80, protocol]), "Python pickle", f"for CIFAR-10 give --data cifar10, or else {_AS_ARRAY}")
        for protocol in range(2, 6)
    ),
)

# Those without a signature of their own, by how their names end.
_ENDINGS = (
    ((".dcm",), "DICOM", _AS_PNG),
    ((".nii.gz",), "NIfTI", _AS_ARRAY),
    ((".tfrecord", ".tfrecords", ".tfrec"), "TFRecord", _AS_PNG),
    ((".pt", ".pth", ".safetensors"), "PyTorch tensor", _AS_ARRAY),
    ((".xlsx", ".xls", ".ods"), "spreadsheet", "save it as CSV"),
    ((".zip", ".tar", ".tar.gz", ".tgz", ".npy", ".npz", ".parquet"), "nested archive", _UNPACK),
    ((".zst", ".lz4"), "Zstandard or LZ4", _UNPACK),
)


class NotAnImage(Unusable):
    """The reason for a file that is in no format we read, as against a damaged image."""


class ForeignFormat(NotAnImage):
    """The reason for a file in a known format that is not read. Its arguments are the format and the way on."""

    def __str__(self) -> str:
        return "is a {} file, which is not read; {}".format(*self.args)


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
    longest_text_before = PngImagePlugin.MAX_TEXT_CHUNK
    PngImagePlugin.MAX_TEXT_CHUNK = _LONGEST_PNG_TEXT
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # it refuses at twice this
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = most_pixels_before
        ImageFile.LOAD_TRUNCATED_IMAGES = load_truncated_before
        PngImagePlugin.MAX_TEXT_CHUNK = longest_text_before


@contextmanager
def opened(file: IO[bytes], name: str) -> Iterator[Image.Image]:
    """Yield the image with only its header read.

    Whatever goes wrong inside the block becomes an `Unusable`: the reason to skip the file. What is the
    machine's doing becomes a `MachineFault`.
    """
    pixels = 0
    try:
        formats = _formats()
        if format_by_suffix := _WITHOUT_A_SIGNATURE.get(suffix_of(name)):
            formats = [*formats, format_by_suffix]
        with Image.open(file, formats=formats) as image:
            pixels = image.width * image.height
            with _one_giant_at_a_time if pixels > _GIANT_PIXELS else nullcontext():
                yield image
    except UnidentifiedImageError:
        file.seek(0)
        raise _unidentified(name, file.read(HEAD_BYTES)) from None
    except Image.DecompressionBombError:
        raise Unusable(f"is over the limit of {MOST_PIXELS:,} pixels") from None
    except Unusable:
        raise
    except Exception as error:  # decoders raise all sorts
        raise_machine_fault(error, name)
        with explaining_machine_faults(name):
            _try_the_machine(file, pixels)
        raise Unusable(f"is damaged: {first_line(error)}") from error


def _try_the_machine(file: IO[bytes], pixels: int) -> None:
    """Read the file and ask for the memory to decode it. Several codecs report a failure of either as broken data."""
    file.seek(0)
    pixels = pixels or _pixels_of_webp(file.read(HEAD_BYTES))
    while file.read(io.DEFAULT_BUFFER_SIZE):
        pass
    if pixels <= MOST_PIXELS:
        np.empty(pixels * _DECODING_BYTES, np.uint8)  # never touched, so it costs nothing


def _pixels_of_webp(head: bytes) -> int:
    """Return the pixels that a WebP file declares, or 0. Its codec takes their memory before it tells the size."""
    if head[8:15] != b"WEBPVP8":
        return 0
    # For the extended, the lossless and the lossy form: where the width is, its bits, and how far on the height is.
    offset, bits, stride = {b"X": (24, 24, 24), b"L": (21, 14, 14)}.get(head[15:16], (26, 14, 16))
    sides = int.from_bytes(head[offset : offset + 6], "little")
    return (sides % 2**bits + 1) * ((sides >> stride) % 2**bits + 1)


def _unidentified(name: str, head: bytes) -> Unusable:
    """Return the reason for a file that Pillow does not know, from its name and its first bytes."""
    if head[_HEIC_BRAND_BYTES] in _HEIC_BRANDS and not reads_heic():
        return Unusable("is HEIC, which needs an extra: pip install '.[heic]'")
    is_a_damaged_image = head[_HEIC_BRAND_BYTES] in (*_HEIC_BRANDS, b"ftypavif")  # these begin as videos do
    if not is_a_damaged_image and (foreign := foreign_format(name, head)):
        return ForeignFormat(*foreign)
    return NotAnImage("is damaged, or not an image" if head else "is empty")


def orientation_of(image: Image.Image) -> int:
    """Return EXIF's orientation, from 1 (upright) to 8. Ask after loading, which turns a TIFF by itself."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if orientation in _EXIF_ORIENTATIONS:
            return int(orientation)
    except Exception as error:  # a viewer shows a picture whose EXIF is broken
        raise_machine_fault(error, "an image's EXIF")
    return 1


def is_on_its_side(orientation: int) -> bool:
    """Return whether an image of this EXIF orientation is stored with its width and height exchanged."""
    return orientation >= 5


def array_of(image: Image.Image) -> np.ndarray:
    """Return [height, width, channels]."""
    return np.atleast_3d(np.asarray(image))


def is_grey(image: Image.Image) -> bool:
    """Return whether the image is stored without colour. Ask before loading."""
    return image.mode in ("1", "L", "LA") or is_deep_grey(image) or png_raw_mode(image) == "LA;16B"


def load_eight_bit(image: Image.Image, file: IO[bytes], ranges: ValueRanges) -> tuple[Image.Image, Extent | None]:
    """Decode the image into mode L, LA, RGB, RGBA or CMYK. For deep grey, also return the extent of its values.

    An animation gives its first frame.
    """
    raw_mode = png_raw_mode(image)
    image.load()
    # A PNG without an alpha channel may name one value that stands for transparent.
    clear_value: Any = image.info.get("transparency") if image.format == "PNG" else None
    if not is_deep_grey(image):
        return _in_a_plain_mode(image, file, raw_mode, clear_value), None

    values = np.asarray(image)
    extent = extent_of(values, declared_bits(image))
    assert extent
    black, white = ranges.range_of(extent)
    if white_is_zero(image):
        black, white = white, black
    grey = Image.fromarray(to_bytes(values, black, white))
    return (grey if clear_value is None else _with_alpha(grey, values != clear_value)), extent


def _in_a_plain_mode(image: Image.Image, file: IO[bytes], raw_mode: str, clear_value: Any) -> Image.Image:
    """Return a loaded image of up to 8 bits without a palette, and with any transparency as a channel."""
    if clear_value is not None and raw_mode in ("L;2", "L;4"):
        # Pillow stretches the pixels to 8 bits, and in some releases not the value that marks them as clear.
        bits = int(raw_mode.removeprefix("L;"))
        largest = 2**bits - 1
        if clear_value <= largest:
            clear_value *= 255 // largest
        return _with_alpha(image, np.asarray(image) != clear_value)
    if clear_value is not None and raw_mode == "RGB;16B":
        high_bytes = np.asarray(image).astype(np.uint16)
        values = (high_bytes << 8) | low_bytes(file, raw_mode)
        return _with_alpha(image, (values != clear_value).any(axis=2))
    if image.has_transparency_data:
        return image if image.mode in ("LA", "RGBA") else image.convert("RGBA")
    if image.mode in ("L", "RGB", "CMYK"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def is_deep_grey(image: Image.Image) -> bool:
    """Return whether the image is grey with more than 8 bits, as integers or floats."""
    return image.mode in ("I", "F") or image.mode.startswith("I;")


def png_raw_mode(image: Any) -> str:
    """Return how a PNG stores its pixels, such as "L;4". It is "" for other formats, and after loading."""
    return image.tile[0].args if image.format == "PNG" and image.tile else ""


def _is_sixteen_bit_tiff(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") and image.format == "TIFF"


def declared_bits(image: Any) -> int | None:
    """Return the depth of a deep grey image, or None for floats and for the wide or signed integers of TIFF."""
    if _is_sixteen_bit_tiff(image):
        return image.tag_v2[ExifTags.Base.BitsPerSample][0]  # scanners write 12 bits, too
    return None if image.mode == "F" or image.format == "TIFF" else 16


def white_is_zero(image: Any) -> bool:
    if not _is_sixteen_bit_tiff(image):
        return False
    return image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO


def low_bytes(file: IO[bytes], raw_mode: str) -> np.ndarray:
    """Return the low byte of each value of a 16-bit RGB or RGBA PNG.

    Pillow keeps the high byte. Told that the values are little-endian, it keeps the other.
    """
    file.seek(0)
    again = Image.open(io.BytesIO(file.read()), formats=["PNG"])
    again.tile = [again.tile[0]._replace(args=raw_mode.replace("16B", "16L"))]
    return np.asarray(again)


def _with_alpha(image: Image.Image, opaque: np.ndarray) -> Image.Image:
    """Add an alpha channel, from a boolean [height, width]."""
    alpha = Image.fromarray(opaque.astype(np.uint8) * 255)
    return Image.merge(f"{image.mode}A", [*image.split(), alpha])


def foreign_format(name: str, head: bytes) -> tuple[str, str] | None:
    """Return the format of a file that is no image of ours, and the way on, if its start or its name tells."""
    for offset, signature, kind, way_on in _SIGNATURES:
        if head.startswith(signature, offset):
            return kind, way_on
    return next(((kind, way_on) for endings, kind, way_on in _ENDINGS if name.lower().endswith(endings)), None)


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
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
