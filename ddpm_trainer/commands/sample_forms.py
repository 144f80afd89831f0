"""One sample as its files, in the form of the data that the model was trained on.

NAME.png is the sample itself if a PNG file can hold that, and else a preview beside NAME.tif or NAME.npy. A model of
images with masks also gives NAME_mask.png.

torchvision's ImageFolder takes every PNG and TIFF file for an example. So in a class folder a TIFF file has no preview,
and a mask is NAME_mask.gif.
"""

import struct
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import tifffile
from PIL.PngImagePlugin import putchunk

from ddpm_trainer.commands.sample_files import as_png
from ddpm_trainer.config.data import ImageOptions
from ddpm_trainer.core.images import picture_of
from ddpm_trainer.core.outputs import Save, write_output
from ddpm_trainer.data.images.value_ranges import from_levels
from ddpm_trainer.data.store import high_bytes

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}


def suffix_of(form: ImageOptions, *, in_class_folder: bool) -> str:
    """Return the suffix of the one file that stands for a sample, in a table and to a loader of pictures."""
    return ".tif" if in_class_folder and form.own_form and form.own_form.suffix == ".tif" else ".png"


def paths_of(path: Path, form: ImageOptions) -> list[Path]:
    """Return all the files of the sample that `path` stands for."""
    own = [path.with_suffix(form.own_form.suffix)] if form.own_form else []
    return list(dict.fromkeys([path, *own, *[mask_path(path)] * form.with_masks]))


def mask_path(path: Path, *, in_class_folder: bool = False) -> Path:
    return path.with_name(f"{path.stem}_mask.{'gif' if in_class_folder else 'png'}")


def with_mask_column(row: Mapping[str, object]) -> Mapping[str, object]:
    """Return a row of metadata.csv with its mask, in a column that Hugging Face's imagefolder reads as a picture."""
    path = Path(str(row["file_name"]))
    return {**row, "mask_file_name": mask_path(path, in_class_folder=len(path.parts) > 1).as_posix()}


def write_sample(
    path: Path,
    pixels: np.ndarray,
    form: ImageOptions,
    *,
    overwrite: bool,
    in_class_folder: bool = False,
    **notes: object,
) -> None:
    """Write uint8 or uint16 [height, width, channels], which has all that the model draws. PNG files get the notes."""
    saves: dict[Path, Save] = {}
    if form.with_masks:
        pixels, marked = pixels[..., :-1], pixels[..., -1:] > np.iinfo(pixels.dtype).max // 2
        mask = picture_of(marked * np.uint8(255))
        as_gif = partial(mask.save, format="GIF", optimize=False)  # which keeps 0 and 255 as the palette's numbers
        saves[mask_path(path, in_class_folder=in_class_folder)] = as_gif if in_class_folder else as_png(mask, **notes)
    saves[path] = as_png(picture_of(high_bytes(pixels[..., : form.shown_channels] if form.bands else pixels)), **notes)
    if own := form.own_form:
        values = from_levels(pixels, own.black, own.white, np.dtype(own.dtype))
        savers: dict[str, Callable[..., None]] = {
            ".png": partial(_save_deep_png, notes=notes),
            ".tif": partial(_save_tiff, form=form),
            ".npy": _save_npy,
        }
        saves[path.with_suffix(own.suffix)] = partial(savers[own.suffix], values)
    for each, save in saves.items():
        write_output(each, save, overwrite=overwrite)


def _save_npy(values: np.ndarray, file: BinaryIO) -> None:
    np.save(file, values[..., 0] if values.shape[2] == 1 else values)


def _save_tiff(values: np.ndarray, file: BinaryIO, form: ImageOptions) -> None:
    channels = values.shape[2]
    photometric = "rgb" if channels > 1 and not form.bands else "minisblack"
    layout = "contig" if channels > 1 else None
    tifffile.imwrite(file, values[..., 0] if channels == 1 else values, photometric=photometric, planarconfig=layout)


def _save_deep_png(values: np.ndarray, file: BinaryIO, notes: dict[str, object]) -> None:
    """Write a PNG file of 16 bits, which Pillow does only in grey. Each row begins with 0, for no filter."""
    height, width, channels = values.shape
    file.write(_PNG_SIGNATURE)
    putchunk(file, b"IHDR", struct.pack(">IIBBBBB", width, height, 16, _PNG_COLOUR_TYPES[channels], 0, 0, 0))
    for key, value in {"Software": "ddpm-trainer", **notes}.items():
        if value is not None:
            putchunk(file, b"iTXt", f"{key}\0\0\0\0\0{value}".encode(errors="replace"))
    putchunk(file, b"IDAT", zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)))
    putchunk(file, b"IEND", b"")
