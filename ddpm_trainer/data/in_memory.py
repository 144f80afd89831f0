"""Images that a program holds, in a tensor or a torch Dataset, as files of arrays for the one reader."""

import hashlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, IterableDataset, Subset

from ddpm_trainer.config.data import MOST_CHANNELS, PICTURE_CHANNELS
from ddpm_trainer.core.console import ProgressBar
from ddpm_trainer.core.files import explaining_write_errors
from ddpm_trainer.core.randomness import Purpose, keeping_globals, seed_globals
from ddpm_trainer.data.private_cache import private_folder
from ddpm_trainer.errors import TrainerError

_IMAGE_KEYS = ("image", "img", "images", "pixel_values")
_LABEL_KEYS = ("label", "labels", "class")
_HASH_DIGITS = 16
_HEADER_BYTES = 128  # of an .npy file with four dimensions


class Written(NamedTuple):
    """Where the images now are."""

    folder: Path
    size: tuple[int, int] | None
    """Their height and width, if all have the same."""
    channels: int


class _Item(NamedTuple):
    pixels: np.ndarray
    """[height, width, channels], with the values as they were given."""
    label: str | None


def write_arrays(images: Any, cache: Path, warn: Callable[[str], None]) -> Written:
    """Write an .npy file for each shape of image, with any labels, into a folder that is named after their content."""
    _refuse_other_things(images)
    with explaining_write_errors(cache), keeping_globals():
        root = private_folder(cache) / "in-memory"
        root.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            partial = Path(scratch, "images")
            partial.mkdir()
            digest, shapes = _write(images, partial)
            folder = root / digest
            with suppress(OSError):  # they are there already, from another process or an earlier launch
                partial.rename(folder)
        if not np.array_equal(_read(images, 0, seed=0).pixels, _read(images, 0, seed=1).pixels):
            warn("The dataset has random transforms, and each image is read only once. Use flip and shift of Images.")
    sizes = {(height, width) for height, width, _ in shapes}
    return Written(folder, sizes.pop() if len(sizes) == 1 else None, max(shape[2] for shape in shapes))


def _refuse_other_things(images: Any) -> None:
    if isinstance(images, DataLoader):
        raise TrainerError("Give the DataLoader's dataset, and its batch_size to Trainer, which does the batching.")
    is_indexed = hasattr(images, "__len__") and hasattr(images, "__getitem__")
    if not is_indexed or isinstance(images, IterableDataset | Mapping):
        kind = type(images).__name__
        raise TrainerError(f"Images come from a path, a tensor, or a Dataset with a length, and not from a {kind}.")
    if isinstance(images, torch.Tensor | np.ndarray) and images.ndim not in (3, 4):
        raise TrainerError(f"A tensor of images is [n, channels, height, width], not {list(images.shape)}.")
    if not len(images):
        raise TrainerError("The dataset is empty.")


def _write(images: Any, folder: Path) -> tuple[str, list[tuple[int, ...]]]:
    """Return a hash of all that was written, and the shapes. One image is in memory at a time."""
    digest = hashlib.sha256()
    stacks: dict[tuple[tuple[int, ...], str], tuple[Path, list[str | None]]] = {}
    with ProgressBar("reading", len(images), "image") as bar:
        for index in range(len(images)):
            pixels, label = _read(images, index, seed=0)
            kind = (pixels.shape, pixels.dtype.str)
            path, labels = stacks.setdefault(kind, (folder / f"{len(stacks)}-images.npy", []))
            with path.open("ab") as file:
                file.write((b"" if labels else bytes(_HEADER_BYTES)) + pixels.tobytes())
            labels.append(label)
            digest.update(ascii((kind, label)).encode() + pixels.tobytes())
            bar.advance()

    for (shape, dtype), (path, labels) in stacks.items():
        with path.open("r+b") as file:
            header = {"descr": dtype, "fortran_order": False, "shape": (len(labels), *shape)}
            np.lib.format.write_array_header_1_0(file, header)
            assert file.tell() == _HEADER_BYTES
        if None not in labels:
            np.save(path.with_name(path.name.replace("images", "labels")), np.array(labels))
    if class_names := _class_names(images):  # so that the classes keep the dataset's own numbers
        (folder / "classes.txt").write_text("\n".join(map(str, class_names)), encoding="utf-8")
        digest.update(ascii(class_names).encode())
    return digest.hexdigest()[:_HASH_DIGITS], [shape for shape, _ in stacks]


def _read(images: Any, index: int, seed: int) -> _Item:
    """Return an item: an image, a tuple that begins with one and perhaps its label, or a mapping of them."""
    if not isinstance(images, torch.Tensor | np.ndarray):
        seed_globals(seed, Purpose.LOADER, index)  # so that random transforms give every launch the same images
    item = images[index]
    image, label = item, None
    if isinstance(item, Mapping):
        image, label = (next((item[key] for key in keys if key in item), None) for keys in (_IMAGE_KEYS, _LABEL_KEYS))
    elif isinstance(item, tuple | list) and item:
        image, label = item[0], item[1] if len(item) > 1 else None
    if isinstance(label, torch.Tensor | np.ndarray | np.generic):
        label = label.item() if np.prod(label.shape) == 1 else None
    if isinstance(label, int) and 0 <= label < len(class_names := _class_names(images)):
        label = str(class_names[label])
    return _Item(_pixels_of(image, index), str(label) if isinstance(label, int | float | str) else None)


def _class_names(images: Any) -> Sequence[object]:
    """Return the names that a dataset of torchvision or of Hugging Face has for its numbers, even through a Subset."""
    if isinstance(images, Subset):
        return _class_names(images.dataset)
    features = getattr(images, "features", None)
    labels = [features[key] for key in _LABEL_KEYS if key in features] if isinstance(features, Mapping) else []
    names = getattr(labels[0], "names", ()) if labels else getattr(images, "classes", ())
    return names if isinstance(names, list | tuple) else ()


def _pixels_of(image: Any, index: int) -> np.ndarray:
    """Return [height, width, channels]. If both fit, a tensor has its channels first and an array last."""
    channels_first = isinstance(image, torch.Tensor)
    if isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)
        is_plain = image.mode in ("L", "RGB", "RGBA", "I", "I;16", "F")
        image = np.asarray(image if is_plain else image.convert("RGBA" if image.has_transparency_data else "RGB"))
    elif isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if not isinstance(image, np.ndarray):
        raise TrainerError(f"Item {index} of the dataset holds no tensor, array or PIL image where one is looked for.")
    if image.ndim == 2:
        return image[..., None]
    if image.ndim != 3 or min(image.shape[0], image.shape[2]) > MOST_CHANNELS:
        raise TrainerError(f"Image {index} has shape {list(image.shape)}, not [channels, height, width].")
    first_fits, last_fits = (image.shape[axis] in PICTURE_CHANNELS for axis in (0, -1))
    is_first = channels_first if first_fits == last_fits else first_fits
    return rearrange(image, "c h w -> h w c") if is_first else image
