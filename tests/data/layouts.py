"""Small data sets for the readers' tests, and what a reader makes of them."""

import io
import itertools
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.data.cache import open_store


def picture(number):
    """An 8x8 PPM file of its own grey. Unlike a PNG's, its bytes are the same with every library."""
    return b"P6 8 8 255\n" + bytes([100 + number]) * 192


def encoded(values, format, **options):
    file = io.BytesIO()
    Image.fromarray(values).save(file, format, **options)
    return file.getvalue()


def npy(values):
    file = io.BytesIO()
    np.save(file, values)
    return file.getvalue()


def npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def ramp(low, high, dtype):
    return np.linspace(low, high, 64).reshape(8, 8).astype(dtype)


def write(pictures, others=None, place="data"):
    """Write a folder or a zip, with a picture under each of the names in `pictures`, and other files by content."""
    files = dict(zip(pictures.split(), map(picture, itertools.count()), strict=False)) | (others or {})
    files = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
    if place.endswith(".zip"):
        Path(place).parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(place, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return place
    for name, content in files.items():
        Path(place, name).parent.mkdir(parents=True, exist_ok=True)
        Path(place, name).write_bytes(content)
    return place


class Reading:
    """What the reader makes of some data."""

    def __init__(self, place="data", **settings):
        self.store = store = open_store(place, ReadingOptions(data=place, **settings))
        self.names = store.names()
        self.labels = {
            name: store.classes[label] for name, label in zip(self.names, store.labels, strict=True) if label >= 0
        }
        self.captions = {name: store.caption(row) for row, name in enumerate(self.names) if store.caption(row)}
        self.held_out = [name for name, held_out in zip(self.names, store.held_out, strict=True) if held_out]
        self.notes = "\n".join(store.findings.notes)
        self.faults = "\n".join(map(" ".join, store.findings.skipped))
