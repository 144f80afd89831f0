import os
from pathlib import Path

import torch

from ddpm_trainer import Images
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.data.cache import open_store
from ddpm_trainer.data.private_cache import own_folder, private_folder
from tests.helpers import names, succeed

CACHE = Path("cache")


def open_to_others():
    """The files in the cache that another user could read."""
    files = [path for path in CACHE.rglob("*") if path.is_file()]
    assert files
    return [path for path in files if all(each.stat().st_mode & 0o077 for each in (path, *path.parents[:-2]))]


def test_nothing_in_a_shared_cache_is_open_to_others_and_the_folder_keeps_its_mode(pictures, features):
    CACHE.mkdir()
    CACHE.chmod(0o1777)
    succeed(f"evaluate {pictures} --reference {pictures} --count 4 --cache-dir cache {features}")
    Images(torch.rand(4, 3, 8, 8), cache_dir="cache")
    assert not open_to_others() and CACHE.stat().st_mode & 0o7777 == 0o1777


def test_two_users_share_no_file(pictures, monkeypatch):
    first = open_store(str(pictures), ReadingOptions(cache_dir="cache"))
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    second = open_store(str(pictures), ReadingOptions(cache_dir="cache"))
    assert first.folder.exists() and sorted([first.folder.parent.name, second.folder.parent.name]) == names(CACHE)


def test_what_lies_open_in_the_cache_is_closed_and_the_users_own_files_are_left(pictures):
    ours = [f"{'a' * 16}-{'b' * 16}/pixels", f"features/{'c' * 32}.npy", "downloads/mnist.npz"]
    staying, theirs = f"in-memory/{'d' * 16}/0-images.npy", ["downloads/holiday.npz", "notes/a.txt"]
    for name in (*ours, staying, *theirs):
        (CACHE / name).parent.mkdir(parents=True, exist_ok=True)
        (CACHE / name).touch()
    for path in CACHE.rglob("*"):
        path.chmod(0o755)
    open_store(str(pictures), ReadingOptions(cache_dir="cache"))
    assert sorted(open_to_others()) == [CACHE / name for name in theirs]
    assert all((own_folder(CACHE) / name).exists() for name in ours) and (CACHE / staying).exists()


def test_a_folder_that_was_opened_is_closed_again_or_else_gets_a_warning(monkeypatch, capsys):
    folder = private_folder(CACHE.absolute())
    folder.chmod(0o755)
    assert private_folder(CACHE.absolute()).stat().st_mode & 0o777 == 0o700 and not capsys.readouterr().err
    folder.chmod(0o755)
    monkeypatch.setattr(Path, "chmod", lambda *_: None)
    private_folder(CACHE.absolute())
    assert "Other users can read" in capsys.readouterr().err
