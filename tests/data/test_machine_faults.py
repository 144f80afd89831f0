"""A passing trouble of the machine is an error, and leaves no file marked as damaged."""

import errno
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ddpm_trainer import TrainerError
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.data.cache import open_store
from ddpm_trainer.data.images import decode
from tests.helpers import noise_picture, succeed, write_pictures

LOAD = "PIL.ImageFile.ImageFile.load"
IO_ERROR, TOO_MANY = (OSError(number, os.strerror(number)) for number in (errno.EIO, errno.EMFILE))


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    ("data", "place", "error", "message"),
    [
        ("data", LOAD, MemoryError(), "Out of memory at even/0.png"),
        ("data", LOAD, OSError("out of memory when reading image file"), "Out of memory"),
        ("data", LOAD, IO_ERROR, "Input/output error"),
        ("data", "PIL.Image.Image.getexif", MemoryError(), "Out of memory"),
        ("data", "pathlib.Path.read_bytes", TOO_MANY, "Too many open files"),
        ("data", "os.listdir", IO_ERROR, "Input/output error"),
        ("data.zip", "zipfile._EndRecData", IO_ERROR, "Input/output error"),
        ("data.zip", "zipfile.ZipExtFile.read", IO_ERROR, "Input/output error"),
        ("data.zip", "zipfile.ZipExtFile.read", MemoryError(), "Out of memory"),
        ("data.npz", "numpy.load", TOO_MANY, "Too many open files"),
        ("data.npz", "psutil.virtual_memory", None, "free memory"),
    ],
)
def test_it_is_an_error_and_the_next_launch_reads_everything(monkeypatch, data, place, error, message):
    write_pictures("data", 2)
    Path("data/even/0.txt").write_text("A caption")
    shutil.make_archive("data", "zip", "data")
    np.savez("data.npz", images=np.zeros((2, 8, 8, 3), np.uint8))
    reading = ReadingOptions(cache_dir="cache", image_size=8, channels=3)
    with monkeypatch.context() as patch:
        patch.setattr(place, failing(error) if error else lambda: type("Memory", (), {"available": 10}))
        with pytest.raises(TrainerError, match=message):
            open_store(data, reading)
    store = open_store(data, reading)
    assert len(store) == 2 and not store.findings.skipped


@pytest.mark.parametrize("options", [{}, {"lossless": True}, {"exif": b"Exif\0\0II*\0"}])
def test_a_codec_that_fails_where_memory_is_short_does_not_blame_the_file(monkeypatch, options):
    file, asked = io.BytesIO(), []
    noise_picture(0, (300, 200)).save(file, "WEBP", **options)
    monkeypatch.setattr(Image, "open", failing(OSError("could not create decoder object")))
    monkeypatch.setattr(np, "empty", lambda size, _: asked.append(size) or failing(MemoryError())())
    with pytest.raises(TrainerError, match="Out of memory"), decode.opened(file, "a.webp"):
        pass
    assert asked == [pytest.approx(300 * 200 * decode._DECODING_BYTES, rel=0.01)]


def test_sampling_does_not_skip_an_input_for_it(pictures, tiny, refused, monkeypatch):
    tiny("--condition grayscale --image-size 8 --steps 1 --out run")
    load, errors = Image.Image.load, [MemoryError()]
    monkeypatch.setattr(Image.Image, "load", lambda image: failing(errors.pop())() if errors else load(image))
    assert "Out of memory at" in refused(f"sample run --input {pictures} --steps 1 --out out")
    succeed(f"sample run --input {pictures}/odd/1.png --steps 1 --out out")
