"""Stacks of images in .npy, .npz and IDX files."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from ddpm_trainer.core.text import decode_text
from ddpm_trainer.data.entries import Container, Entry, Unusable, names_a_held_out_split
from ddpm_trainer.data.images.value_ranges import to_bytes, value_range
from ddpm_trainer.errors import first_line

_FAULTS = (OSError, ValueError, EOFError, struct.error, zipfile.BadZipFile, zlib.error)
_IDX_NAME = re.compile(r"images[-.]idx[34]-ubyte(\.gz)?$")


def is_idx_images(name: str) -> bool:
    return bool(_IDX_NAME.search(name))


def read_arrays(path: Path, prefix: str) -> list[Container]:
    try:
        if is_idx_images(path.name):
            return [_read_idx_pair(path, prefix)]
        if path.suffix.lower() == ".npy":
            return [_read_npy(path, prefix)]
        return _read_npz(path, prefix)
    except _FAULTS as error:
        raise Unusable(f"cannot be read as an array: {first_line(error)}") from error


def labels_beside(path: Path) -> Path | None:
    """labels.npy for images.npy, y_train.npy for x_train.npy, and so on."""
    spellings = (
        ("images", "labels"),
        ("data", "labels"),
        (r"\bx(?=[_.])|(?<=_)x\b", "y"),
        (r"\bX(?=[_.])", "y"),
        (r"\bX(?=[_.])", "Y"),
    )
    candidates = (path.with_name(re.sub(ours, theirs, path.name)) for ours, theirs in spellings)
    return next((each for each in candidates if each != path and each.suffix == ".npy" and each.exists()), None)


def _read_npy(path: Path, prefix: str) -> Container:
    def mapped() -> Container:
        images, labels = np.load(path, mmap_mode="r"), labels_beside(path)
        one_picture = images.ndim == 3 and len(images) == 3 and not labels  # channels first, rather than three greys
        return _stack(images[None] if one_picture else images, prefix, np.load(labels).reshape(-1) if labels else None)

    return Container(mapped().count, lambda: mapped().entries())  # each mapping holds a file open, so none is kept


def _read_npz(path: Path, prefix: str) -> list[Container]:
    with zipfile.ZipFile(path) as archive:
        _check_it_fits(sum(member.file_size for member in archive.infolist()))
    with np.load(path) as archive:
        arrays = {}
        for key in archive:
            with suppress(ValueError):  # an array of objects, such as file names, would need pickle
                arrays[key] = archive[key]
    stacks = [key for key, array in arrays.items() if array.ndim in (3, 4)]
    if not stacks:
        raise Unusable("has no array of 3 or 4 dimensions")
    parts = []
    for held_out in (False, True):
        keys = [key for key in stacks if names_a_held_out_split(key) == held_out]
        named = [key for key in keys if re.search(r"^(x|arr_0|data)(_|$)|im(a)?g|_x$", key.lower())]
        for key in named or keys:
            labels = [
                array.reshape(-1)
                for name, array in arrays.items()
                if re.search(r"^(y|arr_1)(_|$)|label|target|_y$", name.lower())
                and array.size == len(arrays[key])
                and (names_a_held_out_split(name), "val" in name) == (held_out, "val" in key)
            ]
            names = [str(name) for name in arrays.get("classes", ())]
            parts.append(_stack(arrays[key], f"{prefix}{key}/", labels[0] if labels else None, names, held_out))
    return parts


def _read_idx_pair(path: Path, prefix: str) -> Container:
    stem = _IDX_NAME.sub("", path.name)
    labels = next((_read_idx(each) for each in sorted(path.parent.glob(f"{stem}labels[-.]idx1-ubyte*"))), None)
    names_file = path.with_name("classes.txt")
    names = decode_text(names_file.read_bytes()).strip().split("\n") if names_file.exists() else []
    return _stack(_read_idx(path), prefix, labels, names, names_a_held_out_split(path.name))


def _read_idx(path: Path) -> np.ndarray:
    """Two zero bytes, the type (8 is uint8), the number of dimensions, a big-endian size for each, and the values."""
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        zero, kind, dimensions = struct.unpack(">HBB", file.read(4))
        if zero or kind != 8:
            raise ValueError(f"{path.name} is not an IDX file of bytes")
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        _check_it_fits(math.prod(shape))
        content = file.read(math.prod(shape))
    if len(content) < math.prod(shape):
        raise ValueError(f"{path.name} is cut short")
    return np.frombuffer(content, np.uint8).reshape(shape)


def _check_it_fits(size: int) -> None:
    if size > psutil.virtual_memory().available // 2:
        raise Unusable(f"unpacks to {size / 2**30:.1f} GiB, too much for memory; a .npy file is read in place")


def _stack(
    images: np.ndarray, prefix: str, labels: np.ndarray | None, names: Sequence[str] = (), held_out: bool = False
) -> Container:
    images = _channels_last(images)
    if labels is not None and len(labels) != len(images):
        raise Unusable(f"has {len(images)} images and {len(labels)} labels")
    black, white = value_range(images)  # of the whole stack, so that a dark image stays dark

    def label(index: int) -> str | None:
        if labels is None:
            return None
        value = labels[index].item()
        if isinstance(value, str | bytes):
            return value.decode(errors="replace") if isinstance(value, bytes) else value
        return names[int(value)] if 0 <= value < len(names) else f"{value:.12g}"

    def entries() -> Iterator[Entry]:
        for index, image in enumerate(np.asarray(images)):
            yield Entry(f"{prefix}{index}", to_bytes(image, black, white), label(index), held_out=held_out)

    return Container(len(images), entries, names)


def _channels_last(array: np.ndarray) -> np.ndarray:
    """To [n, height, width, channels]."""
    if array.size and array.ndim == 3:  # one colour image, or grey ones
        return array[None] if array.shape[2] in (1, 3, 4) else array[..., None]
    if array.size and array.ndim == 4 and array.shape[3] in (1, 3, 4):
        return array
    if array.size and array.ndim == 4 and array.shape[1] in (1, 3, 4):
        return array.transpose(0, 2, 3, 1)
    raise Unusable(
        f"has shape {list(array.shape)}; images are [n, H, W], [n, H, W, C] or [n, C, H, W], C being 1, 3 or 4"
    )
