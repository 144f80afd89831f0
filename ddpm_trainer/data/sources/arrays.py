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
_CHANNEL_COUNTS = (1, 3, 4)

_IDX_NAME = re.compile(r"images[-.]idx[34]-ubyte(\.gz)?$")
_IDX_UINT8 = 8  # the header's code for that type

# The usual keys in an .npz file, in lower case.
_IMAGES_KEY = re.compile(r"^(x|arr_0|data)(_|$)|im(a)?g|_x$")
_LABELS_KEY = re.compile(r"^(y|arr_1)(_|$)|label|target|_y$")

# What in the name of an .npy file of images is replaced by what, to give the name of its labels.
_LABEL_SPELLINGS = (
    ("images", "labels"),
    ("data", "labels"),
    (r"\bx(?=[_.])|(?<=_)x\b", "y"),
    (r"\bX(?=[_.])", "y"),
    (r"\bX(?=[_.])", "Y"),
)


def is_idx_images(name: str) -> bool:
    """Return whether the name is like MNIST's train-images-idx3-ubyte."""
    return bool(_IDX_NAME.search(name))


def read_arrays(path: Path, prefix: str) -> list[Container]:
    """Return a container for each stack of images in the file, with `prefix` before the entries' names."""
    try:
        if is_idx_images(path.name):
            return [_read_idx_pair(path, prefix)]
        if path.suffix.lower() == ".npy":
            return [_read_npy(path, prefix)]
        return _read_npz(path, prefix)
    except _FAULTS as error:
        raise Unusable(f"cannot be read as an array: {first_line(error)}") from error


def labels_beside(path: Path) -> Path | None:
    """Return the file of labels, if there is one: labels.npy for images.npy, y_train.npy for x_train.npy, and so on."""
    for pattern, replacement in _LABEL_SPELLINGS:
        candidate = path.with_name(re.sub(pattern, replacement, path.name))
        if candidate != path and candidate.suffix == ".npy" and candidate.exists():
            return candidate
    return None


def _read_npy(path: Path, prefix: str) -> Container:
    """Read an .npy file in place. It is mapped anew for each pass, because a mapping holds a file open."""

    def mapped() -> Container:
        images = np.load(path, mmap_mode="r")
        labels_path = labels_beside(path)
        labels = np.load(labels_path).reshape(-1) if labels_path else None
        if images.ndim == 3 and len(images) == 3 and not labels_path:
            images = images[None]  # one picture with its channels first, rather than three grey ones
        return _container_of(images, prefix, labels)

    return Container(mapped().count, lambda: mapped().entries())


def _read_npz(path: Path, prefix: str) -> list[Container]:
    """Read the training stacks of an .npz file, and then the held-out ones.

    Within each of the two, if some stacks are named like images, the others are left out.
    """
    arrays = _load_npz(path)
    stack_keys = [key for key, array in arrays.items() if array.ndim in (3, 4)]
    if not stack_keys:
        raise Unusable("has no array of 3 or 4 dimensions")
    containers = []
    for held_out in (False, True):
        split_keys = [key for key in stack_keys if names_a_held_out_split(key) == held_out]
        image_keys = [key for key in split_keys if _IMAGES_KEY.search(key.lower())]
        for key in image_keys or split_keys:
            labels = _npz_labels(arrays, key)
            class_names = [str(name) for name in arrays.get("classes", ())]
            containers.append(_container_of(arrays[key], f"{prefix}{key}/", labels, class_names, held_out=held_out))
    return containers


def _load_npz(path: Path) -> dict[str, np.ndarray]:
    """Return every array of the file that loads without pickle, by its key."""
    with zipfile.ZipFile(path) as archive:
        _check_fits_in_memory(sum(member.file_size for member in archive.infolist()))
    arrays = {}
    with np.load(path) as archive:
        for key in archive:
            with suppress(ValueError):  # an array of objects, such as file names, would need pickle
                arrays[key] = archive[key]
    return arrays


def _npz_labels(arrays: dict[str, np.ndarray], images_key: str) -> np.ndarray | None:
    """Return the first array that is named like labels, has one for each image, and is of the images' split."""

    def split_of(key: str) -> tuple[bool, bool]:
        return names_a_held_out_split(key), "val" in key  # the second tells validation from test

    for key, array in arrays.items():
        has_one_per_image = array.size == len(arrays[images_key])
        if _LABELS_KEY.search(key.lower()) and has_one_per_image and split_of(key) == split_of(images_key):
            return array.reshape(-1)
    return None


def _read_idx_pair(path: Path, prefix: str) -> Container:
    """Read an IDX file of images, with any labels and classes.txt beside it."""
    stem = _IDX_NAME.sub("", path.name)
    label_paths = sorted(path.parent.glob(f"{stem}labels[-.]idx1-ubyte*"))
    labels = _read_idx(label_paths[0]) if label_paths else None
    classes_path = path.with_name("classes.txt")
    class_names = decode_text(classes_path.read_bytes()).strip().split("\n") if classes_path.exists() else []
    return _container_of(_read_idx(path), prefix, labels, class_names, held_out=names_a_held_out_split(path.name))


def _read_idx(path: Path) -> np.ndarray:
    """Read an IDX file of bytes, gzipped or not.

    It holds two zero bytes, the type, the number of dimensions, a big-endian size for each, and the values.
    """
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        zero, type_code, dimensions = struct.unpack(">HBB", file.read(4))
        if zero != 0 or type_code != _IDX_UINT8:
            raise ValueError(f"{path.name} is not an IDX file of bytes")
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        size = math.prod(shape)
        _check_fits_in_memory(size)
        content = file.read(size)
    if len(content) < size:
        raise ValueError(f"{path.name} is cut short")
    return np.frombuffer(content, np.uint8).reshape(shape)


def _check_fits_in_memory(size: int) -> None:
    """Refuse a file that unpacks to more than half of the available memory."""
    if size > psutil.virtual_memory().available // 2:
        raise Unusable(f"unpacks to {size / 2**30:.1f} GiB, too much for memory; a .npy file is read in place")


def _container_of(
    images: np.ndarray,
    prefix: str,
    labels: np.ndarray | None,
    class_names: Sequence[str] = (),
    *,
    held_out: bool = False,
) -> Container:
    """Return a stack of images, in any layout and range, as entries of bytes."""
    images = _channels_last(images)
    if labels is not None and len(labels) != len(images):
        raise Unusable(f"has {len(images)} images and {len(labels)} labels")
    black, white = value_range(images)  # of the whole stack, so that a dark image stays dark

    def entries() -> Iterator[Entry]:
        for index, image in enumerate(np.asarray(images)):
            pixels = to_bytes(image, black, white)
            label = None if labels is None else _label_text(labels[index].item(), class_names)
            yield Entry(f"{prefix}{index}", pixels, label, held_out=held_out)

    return Container(len(images), entries, class_names)


def _label_text(value: str | bytes | float, class_names: Sequence[str]) -> str:
    """Return a label as text. A number stands for the class name at that place, if there is one."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if 0 <= value < len(class_names):
        return class_names[int(value)]
    return f"{value:.12g}"


def _channels_last(array: np.ndarray) -> np.ndarray:
    """Return a view of the images as [n, height, width, channels]."""
    if array.size and array.ndim == 3:
        is_one_image = array.shape[2] in _CHANNEL_COUNTS  # or else a stack of grey ones
        return array[None] if is_one_image else array[..., None]
    if array.size and array.ndim == 4:
        if array.shape[3] in _CHANNEL_COUNTS:
            return array
        if array.shape[1] in _CHANNEL_COUNTS:
            return array.transpose(0, 2, 3, 1)
    raise Unusable(
        f"has shape {list(array.shape)}; images are [n, H, W], [n, H, W, C] or [n, C, H, W], C being 1, 3 or 4"
    )
