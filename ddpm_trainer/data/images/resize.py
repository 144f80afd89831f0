"""From one entry to the pixels that the model sees: upright, in sRGB, resized and never squashed."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageCms

from ddpm_trainer.data.entries import Entry, Unusable
from ddpm_trainer.data.images.decode import is_grey, load_eight_bit, opened, orientation_of

_TURN = Image.Transpose
_UPRIGHT = {
    2: _TURN.FLIP_LEFT_RIGHT,
    3: _TURN.ROTATE_180,
    4: _TURN.FLIP_TOP_BOTTOM,
    5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_270,
    7: _TURN.TRANSVERSE,
    8: _TURN.ROTATE_90,
}


@dataclass(frozen=True)
class Target:
    height: int
    width: int
    channels: int
    fit: str = "crop"
    background: str = "#ffffff"


class Resized(NamedTuple):
    pixels: np.ndarray
    """uint8 [height, width, channels]."""
    digest: int
    """63 bits of the source's hash, which unlike the pixels does not depend on Pillow's release."""
    source_size: tuple[int, int]
    """Height and width, upright."""


def resize_entry(entry: Entry, target: Target) -> Resized:
    if isinstance(array := entry.content, np.ndarray):
        digest, size = _short(hashlib.sha256(array.tobytes()).digest()), (array.shape[0], array.shape[1])
        if array.shape != (target.height, target.width, target.channels):
            array = _finish(
                _resize(Image.fromarray(array[..., 0] if array.shape[2] == 1 else array), target, 1), target
            )
        return Resized(array, digest, size)
    with _file_of(entry) as file:
        with opened(file, entry.name) as image:
            full_size = image.size
            # A JPEG decodes several times as fast at 1/2, 1/4 or 1/8. Twice the size leaves the filter enough.
            image.draft(None, (2 * max(target.height, target.width),) * 2)
            eight_bit = load_eight_bit(image, file)
            orientation = orientation_of(image)
            width, height = (full_size if image.format != "TIFF" else image.size)[:: -1 if orientation > 4 else 1]
            pixels = _finish(_to_srgb(_resize(eight_bit, target, orientation), image.info.get("icc_profile")), target)
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]
        return Resized(pixels, _short(digest), (height, width))


def measure_entry(entry: Entry, exact_up_to: int) -> tuple[tuple[int, int], bool]:
    """(height, width) and whether it is grey. A larger image is judged by its header, and may be on its side."""
    if isinstance(array := entry.content, np.ndarray):
        return (array.shape[0], array.shape[1]), array.shape[2] == 1
    with _file_of(entry) as file, opened(file, entry.name) as image:
        grey = is_grey(image)
        if max(image.size) > exact_up_to or image.height == image.width:
            return (image.height, image.width), grey
        image.load()
        return (image.size if orientation_of(image) > 4 else (image.height, image.width)), grey


@contextmanager
def _file_of(entry: Entry) -> Iterator[IO[bytes]]:
    if isinstance(entry.content, Unusable):
        raise entry.content
    try:
        file = entry.content.open("rb") if isinstance(entry.content, Path) else io.BytesIO(bytes(entry.content))
    except OSError as error:
        raise Unusable(f"cannot be opened: {error.strerror}") from error
    with file:
        yield file


def _short(digest: bytes) -> int:
    return int.from_bytes(digest[:8]) >> 1


def _resize(image: Image.Image, target: Target, orientation: int) -> Image.Image:
    """Turning it afterwards is cheaper, and is the same because the crop is central."""
    width, height = (target.height, target.width) if orientation > 4 else (target.width, target.height)
    scales = (width / image.width, height / image.height)
    box = None
    if target.fit == "pad":
        width, height = (max(1, round(side * min(scales))) for side in image.size)
    else:
        left = max(0.0, (image.width - width / max(scales)) / 2)
        top = max(0.0, (image.height - height / max(scales)) / 2)
        box = (left, top, image.width - left, image.height - top)
    image = image.resize((width, height), Image.Resampling.BICUBIC, box, reducing_gap=4)
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    transform = _transform(profile, image.mode) if isinstance(profile, bytes) and image.mode[0] != "L" else None
    return transform.apply(image) if transform else image


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        shared_by_threads = ImageCms.Flags.NOCACHE
        return ImageCms.buildTransform(source, srgb, mode, "RGBA" if mode == "RGBA" else "RGB", flags=shared_by_threads)
    except (OSError, ImageCms.PyCMSError):
        return None  # as a viewer does with a broken profile


def _finish(image: Image.Image, target: Target) -> np.ndarray:
    size = (target.width, target.height)
    if image.mode in ("LA", "RGBA") or image.size != size:
        canvas = Image.new("RGBA", size, target.background + ("00" if target.channels == 4 else "ff"))
        canvas.alpha_composite(image.convert("RGBA"), ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
        image = canvas
    mode = {1: "L", 3: "RGB", 4: "RGBA"}[target.channels]
    return np.asarray(image.convert(mode)).reshape(target.height, target.width, target.channels)
