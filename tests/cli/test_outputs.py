"""No command destroys a file unless it is asked to."""

import errno
import re
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
from PIL import Image

from ddpm_trainer.core.outputs import NameTaken, next_numbers, write_output
from tests.helpers import names, noise_picture, pixels, succeed

NUMBERED = re.compile(r"(\d+)\.png")


@pytest.fixture(scope="module")
def run(pictures, tmp_path_factory):
    out = tmp_path_factory.mktemp("outputs") / "run"
    succeed(f"train --recipe tiny --data {pictures} --steps 1 --num-samples 1 --sample-steps 2 --out {out}")
    return out


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_second_command_adds_to_the_folder_and_says_what(run, capsys):
    command = f"sample {run} --count 2 --grid --gif --save-noise"
    succeed(f"{command} --out drawn")
    first = contents("drawn")
    assert sorted(first) == ["denoising.gif", "grid.png", "noise.npz", "sample-000000.png", "sample-000001.png"]
    succeed(f"{command} --out alone --seed 5")
    succeed(f"{command} --out drawn --seed 5")
    said = capsys.readouterr()
    added = ["denoising-000002.gif", "grid-000002.png", "noise-000002.npz", "sample-000002.png", "sample-000003.png"]
    assert first.items() <= contents("drawn").items() and sorted(contents("drawn").keys() - first) == added
    assert all(name in said.out for name in added) and "repeats" not in said.err
    assert contents("drawn")["sample-000003.png"] == contents("alone")["sample-000001.png"]
    with Image.open("drawn/sample-000003.png") as picture:
        assert (picture.info["seed"], picture.info["index"]) == ("5", "1")

    succeed(f"{command} --out drawn --seed 5")
    assert "repeats sample-000002.png. For other pictures, give another --seed" in capsys.readouterr().err


def test_files_of_the_users_are_spared_and_numbers_follow_the_highest(run):
    Path("drawn").mkdir()
    for name in ("grid.png", "grid-000008.png", "sample-000007.png"):
        Path("drawn", name).write_text("mine")
    before = contents("drawn")
    succeed(f"sample {run} --count 1 --grid --out drawn")
    assert before.items() <= contents("drawn").items()
    assert contents("drawn").keys() - before == {"sample-000008.png", "grid-000008-2.png"}


def test_overwrite_replaces_anything_but_the_input(run, refused):
    command = f"sample {run} --count 1 --grid --out drawn"
    succeed(command)
    before = contents("drawn")
    Path("link.png").symlink_to("drawn/grid.png")
    for image in ("drawn/sample-000000.png", "link.png"):
        assert "is an input" in refused(f"{command} --image {image} --overwrite")
    assert contents("drawn") == before
    succeed(f"{command} --seed 1 --overwrite")
    after = contents("drawn")
    assert after.keys() == before.keys() and not after.items() & before.items()
    succeed(f"{command} --image drawn/sample-000000.png")
    assert after.items() < contents("drawn").items()


@pytest.mark.parametrize(
    ("command", "path"),
    [
        ("check-data {data} --cache-dir cache --sheet holiday.png", "holiday.png"),
        ("check-data {data} --cache-dir cache --dump dump", "dump/odd/9.png.png"),
        ("info {run} --gif holiday.gif", "holiday.gif"),
    ],
)
def test_a_named_file_is_refused_before_any_work_unless_it_may_be_replaced(run, pictures, refused, command, path):
    command, path = command.format(data=pictures, run=run), Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    assert "--overwrite" in refused(command)
    assert path.read_text() == "mine" and [file for file in Path().rglob("*") if file.is_file()] == [path]
    succeed(f"{command} --overwrite")
    assert pixels(path).size


def test_a_dump_of_an_archive_loses_neither_a_file_nor_a_member_with_anothers_name(refused):
    with tarfile.open("a.tar", "w") as archive:
        for seed, name in enumerate(("a.png", "A.png")):
            noise_picture(seed).save("member.png")
            archive.add("member.png", name)
    succeed("check-data a.tar --dump dump")
    assert len(names("dump")) == 2
    Path("dump/a.png.png").unlink()
    assert "--overwrite" in refused("check-data a.tar --dump dump") and len(names("dump")) == 1


def test_commands_at_once_get_numbers_of_their_own():
    together = Barrier(4, timeout=60)

    def take(_):
        together.wait()
        with next_numbers(Path("out"), NUMBERED, 3) as numbers:
            together.wait()
            return numbers

    with ThreadPoolExecutor(4) as pool:
        assert len({number for numbers in pool.map(take, range(4)) for number in numbers}) == 12
    assert not contents("out")


def test_the_numbers_of_a_killed_command_are_free_again(monkeypatch):
    with next_numbers(Path("out"), NUMBERED, 3):
        monkeypatch.setattr("psutil.pid_exists", lambda _: False)
        with next_numbers(Path("out"), NUMBERED, 2) as numbers:
            assert numbers == range(2)


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_that_appears_during_the_write_is_spared(monkeypatch, has_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links")

    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    write_output(Path("free"), lambda file: file.write(b"ours"), overwrite=False)
    with pytest.raises(NameTaken):
        write_output(Path("taken"), lambda _: Path("taken").write_text("theirs"), overwrite=False)
    assert contents(".") == {"free": b"ours", "taken": b"theirs"}
