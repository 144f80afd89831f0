import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from ddpm_trainer import TrainerError
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.data import cache
from tests.helpers import names, noise_picture, succeed, trainer_for, write_pictures


def store(**settings):
    return cache.open_store("data", ReadingOptions(**{"cache_dir": "cache"} | settings))


@pytest.fixture
def builds(monkeypatch):
    write_pictures("data", 4)
    calls, write_store = [], cache.write_store
    monkeypatch.setattr(cache, "write_store", lambda *given: calls.append(1) or write_store(*given))
    return calls


def test_it_is_built_once_even_by_several_at_a_time_and_outside_the_data(builds):
    with ThreadPoolExecutor(3) as pool:
        assert [len(built) for built in pool.map(lambda _: store(), range(3))] == [4] * 3
    assert len(builds) == 1 and names("data") == ["even", "odd"]


def test_another_size_gets_a_store_of_its_own(builds):
    store()
    assert store(image_size=4).pixels.shape == (4, 4, 4, 3) and len(builds) == 2


def test_a_change_is_noticed_even_at_the_same_size_and_time_and_the_stale_store_goes(builds):
    before, stamp = store().pixels[0].copy(), Path("data/even/0.png").stat()
    noise_picture(9).save("data/even/0.png")
    os.utime("data/even/0.png", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert not np.array_equal(store().pixels[0], before)
    assert len(names("cache", "*/*/pixels")) == 1


def test_an_interrupted_store_is_never_used(builds, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("ddpm_trainer.data.building._in_order", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            store()
    assert len(store()) == 4 and len(builds) == 2


def test_a_cut_store_is_never_used(builds):
    whole = store().pixels.copy()
    next(Path("cache").glob("*/*/pixels")).write_bytes(b"cut")
    assert np.array_equal(store().pixels, whole) and len(builds) == 2


def test_a_place_inside_the_data_is_refused(builds):
    with pytest.raises(TrainerError, match="inside the data"):
        store(cache_dir="data/cache")


def test_too_little_space_is_refused(builds, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(TrainerError, match=r"free.*--cache-dir"):
        store()


@pytest.mark.parametrize(
    ("files", "shape"),
    [
        ([("L", 12, 20), ("L", 12, 20)], (20, 12, 1)),
        ([("L", 12, 12), ("RGBA", 12, 12)], (12, 12, 3)),
        ([("I;16", 12, 12), ("1", 13, 12)], (64, 64, 1)),
        ([("RGB", 100, 100)], (64, 64, 3)),
    ],
)
def test_the_default_shape(files, shape):
    Path("data").mkdir()
    for index, (mode, *size) in enumerate(files):
        Image.new(mode, size).save(f"data/{index}.png")
    assert store().pixels.shape[1:] == shape


def test_a_damaged_file_has_no_say_in_the_shape(builds):
    noise_picture(0, (90, 90)).save("data/cut.png")
    os.truncate("data/cut.png", 500)
    assert store().pixels.shape == (4, 8, 8, 3)


def test_a_dry_run_decodes_only_a_sample_unless_it_is_strict(monkeypatch, capsys):
    monkeypatch.setattr("ddpm_trainer.data.dataset._MOST_DECODED_IN_A_DRY_RUN", 2)
    write_pictures("data", 6)
    succeed("train --recipe tiny --data data --dry-run")
    said = capsys.readouterr()
    assert "6 images of 8x8x3" in said.out and "4 image(s) are only counted" in said.err
    succeed("train --recipe tiny --data data --dry-run --strict")
    assert "only counted" not in capsys.readouterr().err


def test_the_counter_counts_images_only(monkeypatch):
    write_pictures("data", 4)
    Path("data/notes.md").write_text("Hello")
    bars = []
    monkeypatch.setattr("ddpm_trainer.core.console.ProgressBar.__exit__", lambda bar, *_: bars.append(bar))
    store()
    assert [(bar._done, bar._total) for bar in bars] == [(4, 4)] * 2


def test_a_run_folder_inside_the_data_is_not_data():
    write_pictures("data", 4)
    for steps in (1, 2):
        succeed(f"train --recipe tiny --data data --out data/results --steps {steps} --num-samples 1")
    assert len(store()) == 4


def test_pixels_that_were_written_over_are_decoded_again(pictures):
    reading = ReadingOptions(cache_dir="cache")
    store = cache.open_store(str(pictures), reading)
    before = store.pixels.copy()
    (store.folder / "pixels").write_bytes(bytes(before.size))
    assert (cache.open_store(str(pictures), reading).pixels == before).all()


def test_a_cache_that_is_deleted_during_its_build_needs_only_another_launch(monkeypatch):
    write_pictures("data", 4)
    write_store = cache.write_store
    with monkeypatch.context() as patched:
        patched.setattr(cache, "write_store", lambda *given: shutil.rmtree("cache") or write_store(*given))
        with pytest.raises(TrainerError, match="launch again"):
            store()
    assert len(store()) == 4


@pytest.mark.parametrize("name", ["pixels", "index"])
def test_a_store_that_is_cut_in_mid_run_gives_an_error_and_is_built_again(builds, name):
    job = {"recipe": "tiny", "data": "data", "cache_dir": "cache", "steps": 2, "num_samples": 0, "out": "run"}
    job["class_conditional"] = True
    trainer = trainer_for(**job)
    os.truncate(next(Path("cache").glob(f"*/*/{name}")), 0)
    with pytest.raises(TrainerError, match=f"{name} was cut short"):
        trainer.train()
    trainer_for(**job).train()
    assert len(builds) == 2


def test_what_is_taken_from_a_store_is_plain(builds):
    opened = store()
    assert type(opened.pixels[[0, 1]]) is type(opened.labels + 1) is np.ndarray
    assert type(opened.labels.max()) is type(opened.labels[0]) is np.int64


def test_a_complete_cache_is_used_on_a_read_only_disk(builds, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    store()
    monkeypatch.setattr(cache, "FileLock", refuse)
    monkeypatch.setattr(os, "mkdir", refuse)
    assert len(store()) == 4
    with pytest.raises(TrainerError, match=r"Read-only.*--cache-dir"):
        store(image_size=4)
