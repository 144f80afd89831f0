"""Stacks of images in .npy, .npz and IDX files, of any layout and range of values, as entries."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from ddpm_trainer.config.data import MOST_CHANNELS, PICTURE_CHANNELS, SourceOptions
from ddpm_trainer.data.entries import Container, Entry, Findings, MachineFault, Unusable, blaming_the_file
from ddpm_trainer.data.images.value_ranges import Range, ValueRanges, extent_of
from ddpm_trainer.data.sources.names import pick_column
from ddpm_trainer.data.sources.records import decoded_labels, text_of
from ddpm_trainer.data.sources.splits import Side, is_training, side_of, split_word
from ddpm_trainer.errors import some_of

_FAULTS = (OSError, ValueError, EOFError, struct.error, zipfile.BadZipFile, zlib.error)

# An array of two dimensions is one grey picture if it is shaped like one, and not like rows of flattened pictures.
_SHORTEST_SIDE = 8
_MOST_ELONGATION = 4

_IDX_NAME = re.compile(r"images[-.]idx[34]-ubyte(\.gz)?$")
_IDX_LABELS_NAME = re.compile(r"labels[-.]idx1-ubyte(\.gz)?$")
_IDX_UINT8 = 8  # the header's code for that type

# The usual keys in an .npz file, in lower case.
_IMAGES_KEY = re.compile(r"^(x|arr_0|data)(_|$)|im(a)?g|_x$")
_LABELS_KEY = re.compile(r"^(y|arr_1)(_|$)|label|target|_y$")
_LATENTS_KEY = re.compile(r"latent")

# What in the name of an .npy file of images is replaced by what, to give the name of its labels.
_LABEL_SPELLINGS = (
    ("images", "labels"),
    ("data", "labels"),
    (r"\bx(?=[_.])|(?<=_)x\b", "y"),
    (r"\bX(?=[_.])", "y"),
    (r"\bX(?=[_.])", "Y"),
)

_MOST_BANDS_OF_ANY_SHAPE = 16


def is_idx_images(name: str) -> bool:
    """Return whether the name is like MNIST's train-images-idx3-ubyte."""
    return bool(_IDX_NAME.search(name))


def is_idx_labels(name: str) -> bool:
    """Return whether the name is like MNIST's train-labels-idx1-ubyte, which is read along with its images."""
    return bool(_IDX_LABELS_NAME.search(name))


def read_arrays(path: Path, prefix: str, spec: SourceOptions, findings: Findings) -> list[Container]:
    """Return a container for each stack of images in the file, with `prefix` before the entries' names."""
    with blaming_the_file(path, "cannot be read as an array", _FAULTS):
        if is_idx_images(path.name):
            return _read_idx_pair(path, prefix, spec, findings)
        if path.suffix.lower() == ".npy":
            return [_read_npy(path, prefix, spec, findings)]
        return _read_npz(path, prefix, spec, findings)


def labels_beside(path: Path) -> Path | None:
    """Return the file of labels, if there is one: labels.npy for images.npy, y_train.npy for x_train.npy, and so on."""
    for pattern, replacement in _LABEL_SPELLINGS:
        candidate = path.with_name(re.sub(pattern, replacement, path.name))
        if candidate != path and candidate.suffix == ".npy" and candidate.exists():
            return candidate
    return None


def _read_npy(path: Path, prefix: str, spec: SourceOptions, findings: Findings) -> Container:
    """Read an .npy file in place. It is mapped anew for each pass, because a mapping holds a file open."""
    name = _name_of(path, prefix)
    labels_path = labels_beside(path)
    labels = _labels_in(labels_path.name, np.load(labels_path), spec, findings) if labels_path else None
    shape = np.load(path, mmap_mode="r").shape
    is_a_stack = labels is not None or (_was_a_stack(shape, spec) and shape[0] != 3)
    layout = _layout_of(shape, name, spec, findings, is_a_stack=is_a_stack)
    class_names = _class_names(path, spec, findings) if labels_path else []

    def mapped() -> Container:
        return container_of(np.load(path, mmap_mode="r"), layout, name, prefix, labels, class_names)

    container = replace(mapped(), entries=lambda: mapped().entries())
    # A file of one picture goes by its own name, by which it is paired.
    return container if "n" in layout else container.with_each(lambda _, entry: entry._replace(name=name))


def _class_names(path: Path, spec: SourceOptions, findings: Findings) -> list[str]:
    """Return the names in any classes.txt beside a file."""
    if not (listed := path.with_name("classes.txt")).exists():
        return []
    return text_of(listed.name, listed.read_bytes(), spec, findings).strip().split("\n")


def _labels_in(name: str, labels: np.ndarray, spec: SourceOptions, findings: Findings) -> np.ndarray:
    """Return one label for each image. A one-hot row stands for the place of its 1."""
    if labels.ndim != 2 or min(labels.shape) == 1:
        return decoded_labels(name, labels.reshape(-1), spec, findings)
    if not _is_one_hot(labels):
        raise Unusable(f"has labels of shape {list(labels.shape)} in {name}, which do not give each image one class")
    return labels.argmax(axis=1)


def _is_one_hot(labels: np.ndarray) -> bool:
    return labels.ndim == 2 and labels.dtype.kind in "buif" and np.allclose(labels.sum(axis=1), 1, atol=0.01)


def _layout_of(shape: tuple[int, ...], name: str, spec: SourceOptions, findings: Findings, *, is_a_stack: bool) -> str:
    """Return the order of an array's dimensions, such as "nhwc", and say so if its shape leaves that in doubt."""
    if spec.array_layout and len(spec.array_layout) == len(shape):
        return spec.array_layout
    if spec.array_layout and len(shape) > 2:
        raise Unusable(f"has shape {list(shape)}, which does not fit --array-layout {spec.array_layout}")
    if len(shape) == 2 and not is_a_stack and _is_one_grey_picture(shape):
        layout, is_sure = "hw", False
    elif len(shape) == 3:
        layout, is_sure = ("nhw", True) if is_a_stack else _layout_of_three(*shape)
    elif len(shape) == 4:
        is_last, is_first = (shape[axis] in PICTURE_CHANNELS for axis in (3, 1))
        is_sure = is_last != is_first or shape[1] == shape[3]
        layout = "nhwc" if is_last or (not is_first and _is_odd_one_out(shape[3], *shape[1:3])) else "nchw"
    else:
        raise Unusable(f"has shape {list(shape)}; images are [n, H, W], [n, H, W, C] or [n, C, H, W]")
    if not is_sure:
        what = {"hw": "one grey image", "nhw": "a stack of grey images"}.get(layout, f"[{', '.join(layout.upper())}]")
        advice = "" if layout == "hw" else "--array-layout overrules."
        findings.tally(f"array(s) of {len(shape)} dimensions are each read as {what}", f"{name}, {list(shape)}", advice)
    return layout


def _was_a_stack(shape: tuple[int, ...], spec: SourceOptions) -> bool:
    """Return whether a run that knew no bands has taken this for grey images."""
    return spec.guesses_as_release_2 and len(shape) == 3 and shape[2] not in PICTURE_CHANNELS


def _layout_of_three(first: int, middle: int, last: int) -> tuple[str, bool]:
    """Return whether these are one image or several grey ones, and whether that is beyond doubt."""
    if last in PICTURE_CHANNELS:
        return "hwc", True
    if first == 3:
        return "chw", False
    has_few_bands = 2 * last <= min(first, middle, 2 * _MOST_BANDS_OF_ANY_SHAPE)
    if first == middle != last or (has_few_bands and _is_odd_one_out(last, first, middle)):
        return "hwc", False
    return "nhw", first == 1 or first >= middle == last


def _is_odd_one_out(last: int, first: int, middle: int) -> bool:
    """Return whether the first two sides make a squarer picture than the last two."""
    return max(first, middle) * min(middle, last) < max(middle, last) * min(first, middle)


def _name_of(path: Path, prefix: str) -> str:
    return prefix.removesuffix("/") or path.name


def _is_one_grey_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and min(shape) >= _SHORTEST_SIDE and max(shape) <= _MOST_ELONGATION * min(shape)


def _read_npz(path: Path, prefix: str, spec: SourceOptions, findings: Findings) -> list[Container]:
    """Read the training stacks of an .npz file, and then the held-out ones.

    Within each of the two, if some stacks are named like images, the others are left out.
    """
    name = _name_of(path, prefix)
    arrays = _load_npz(path)
    of_inputs = pick_column(arrays, spec.condition_column)
    if spec.condition_column and of_inputs is None:
        raise Unusable(f"has no array {spec.condition_column} among {some_of(list(arrays))}")
    stacks = _npz_stacks({key: array for key, array in arrays.items() if key != of_inputs}, spec)
    splits = {key: split_word(key) for key in stacks}
    findings.splits.update(splits.values())
    class_names = [str(each) for each in arrays.get("classes", ())]

    containers = []
    for side in (Side.TRAINING, Side.HELD_OUT):
        keys = [key for key in stacks if side_of(splits[key], spec) is side]
        image_keys = [key for key in keys if _IMAGES_KEY.search(key.lower())] or keys
        for key in keys:
            if key not in image_keys:
                findings.tally("array(s) are not read", f"{key} in {name}", "--image-column names the one to read.")
                continue
            of_labels = _npz_labels(arrays, key, len(stacks[key]), spec)
            findings.detect(image_column=key, label_column=of_labels)
            labels = _labels_in(name, arrays[of_labels], spec, findings) if of_labels else None
            held_out = side is Side.HELD_OUT
            is_a_stack = labels is not None or _was_a_stack(stacks[key].shape, spec)
            layout = _layout_of(stacks[key].shape, name, spec, findings, is_a_stack=is_a_stack)
            container = container_of(
                stacks[key], layout, name, f"{prefix}{key}/", labels, class_names, held_out=held_out
            )
            if of_inputs and len(arrays[of_inputs]) != len(stacks[key]):
                raise Unusable(f"has {len(stacks[key])} images in {key} and {len(arrays[of_inputs])} in {of_inputs}")
            containers.append(_with_inputs(container, f"{prefix}{of_inputs}/") if of_inputs else container)
    return containers


def _with_inputs(container: Container, prefix: str) -> Container:
    """Return a stack whose images each have the same row of another stack as their input."""
    return container.with_each(lambda row, entry: entry._replace(input_name=f"{prefix}{row}"))


def _npz_stacks(arrays: dict[str, np.ndarray], spec: SourceOptions) -> dict[str, np.ndarray]:
    """Return the arrays that may be images, each with 3 or 4 dimensions."""
    if spec.image_column:
        key = pick_column(arrays, spec.image_column)
        if key is None:
            raise Unusable(f"has no array {spec.image_column} among {some_of(list(arrays))}")
        arrays = {key: arrays[key]}
    elif any(_LATENTS_KEY.search(key.lower()) for key in arrays):
        arrays = {key: array for key, array in arrays.items() if not _LATENTS_KEY.search(key.lower())}
        if not any(array.ndim in (3, 4) for array in arrays.values()):
            raise Unusable("holds an autoencoder's latents, which are not pixels; give --data the images themselves")

    stacks = {key: array for key, array in arrays.items() if array.ndim in (3, 4)}
    if not stacks and not any(_LABELS_KEY.search(key.lower()) and array.ndim == 1 for key, array in arrays.items()):
        stacks = {key: array[None] for key, array in arrays.items() if _is_one_grey_picture(array.shape)}
    if not stacks:
        raise Unusable("has no array of 3 or 4 dimensions")
    return stacks


def _load_npz(path: Path) -> dict[str, np.ndarray]:
    """Return every array of the file that loads without pickle, by its key."""
    with zipfile.ZipFile(path) as archive:
        _check_fits_in_memory(path, sum(member.file_size for member in archive.infolist()))
    arrays = {}
    with np.load(path) as archive:
        for key in archive:
            with suppress(ValueError):  # an array of objects, such as file names, would need pickle
                arrays[key] = archive[key]
    return arrays


def _npz_labels(arrays: dict[str, np.ndarray], images_key: str, count: int, spec: SourceOptions) -> str | None:
    """Return the first key that is named like labels, has one for each image, and is of the images' split."""

    def split_of(key: str) -> str:
        return "" if is_training(key) else split_word(key)[: len("val")]  # val and validation are one split

    if spec.label_column and (chosen := pick_column(arrays, spec.label_column)):
        return chosen
    for key, array in arrays.items():
        is_named_so = _LABELS_KEY.search(key.lower()) and split_of(key) == split_of(images_key)
        if is_named_so and (array.size == count or (_is_one_hot(array) and len(array) == count)):
            return key
    return None


def _read_idx_pair(path: Path, prefix: str, spec: SourceOptions, findings: Findings) -> list[Container]:
    """Read an IDX file of images, with any labels and classes.txt beside it."""
    stem = _IDX_NAME.sub("", path.name)
    label_paths = sorted(path.parent.glob(f"{stem}labels[-.]idx1-ubyte*"))
    labels = _read_idx(label_paths[0]) if label_paths else None
    images, class_names = _read_idx(path), _class_names(path, spec, findings)
    layout = _layout_of(images.shape, path.name, spec, findings, is_a_stack=True)
    held_out = side_of(split_word(path.name), spec) is Side.HELD_OUT
    return [container_of(images, layout, _name_of(path, prefix), prefix, labels, class_names, held_out=held_out)]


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
        _check_fits_in_memory(path, size)
        content = file.read(size)
    if len(content) < size:
        raise ValueError(f"{path.name} is cut short")
    return np.frombuffer(content, np.uint8).reshape(shape)


def _check_fits_in_memory(path: Path, size: int) -> None:
    """Refuse a file that unpacks to more than half of the available memory."""
    if size > psutil.virtual_memory().available // 2:
        raise MachineFault(
            f"{path} unpacks to {size / 2**30:.1f} GiB, which is over half of the free memory. Free some, or save the "
            "images as .npy, which is read in place."
        )


def container_of(
    images: np.ndarray,
    layout: str,
    name: str,
    prefix: str,
    labels: np.ndarray | None,
    class_names: Sequence[str] = (),
    *,
    held_out: bool = False,
) -> Container:
    """Return the stack in the file `name`, with its values as they are. `with_ranges` gives them a range."""
    images = _as_a_stack(images, layout)
    if labels is not None and len(labels) != len(images):
        raise Unusable(f"has {len(images)} images and {len(labels)} labels")

    def entries() -> Iterator[Entry]:
        for index, image in enumerate(np.asarray(images)):
            label = None if labels is None else _label_text(labels[index].item(), class_names)
            yield Entry(f"{prefix}{index}", image, label, held_out=held_out)

    return Container(len(images), entries, class_names, name, extent_of(images))


def with_ranges(containers: list[Container], ranges: ValueRanges, findings: Findings) -> list[Container]:
    """Return the containers with one black and white for all their stacks, so that a dark image stays dark."""
    for container in containers:
        if container.extent:
            ranges.add(container.extent)

    scaled = []
    refused = set()
    for container in containers:
        try:
            if container.extent:
                container = _scaled(container, ranges.range_of(container.extent))
            scaled.append(container)
        except Unusable as error:
            findings.skipped.append((container.name, str(error)))
            refused.add(container.name)
    return [container for container in scaled if container.name not in refused]  # a file is skipped whole


def _scaled(container: Container, ends: Range) -> Container:
    return container.with_each(lambda _, entry: entry._replace(ends=ends))


def _label_text(value: str | float, class_names: Sequence[str]) -> str:
    """Return a label as text. A number stands for the class name at that place, if there is one."""
    if isinstance(value, str):
        return value
    if 0 <= value < len(class_names):
        return class_names[int(value)]
    return f"{value:.12g}"


def _as_a_stack(array: np.ndarray, layout: str) -> np.ndarray:
    """Return a view of the images as [n, height, width, channels]."""
    if not array.size or dict(zip(layout, array.shape, strict=True)).get("c", 1) > MOST_CHANNELS:
        raise Unusable(f"has shape {list(array.shape)}, which is empty or over the limit of {MOST_CHANNELS} channels")
    axes = layout + "".join(axis for axis in "nc" if axis not in layout)
    return array.reshape(array.shape + (1,) * (4 - array.ndim)).transpose([axes.index(axis) for axis in "nhwc"])
