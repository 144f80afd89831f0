import csv
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from ddpm_trainer.commands.sample_table import class_folders
from ddpm_trainer.data.stream import balanced
from tests.helpers import noise_picture, pixels, succeed, trainer_for
from tests.jobs.test_scientific_images import write_tiff

SIZES = {"benign": 6, "=1+1": 3, "rare": 1}


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder, seeds = tmp_path_factory.mktemp("scans") / "data", iter(range(100))
    for name, size in SIZES.items():
        (folder / name).mkdir(parents=True)
        for number in range(size):
            noise_picture(next(seeds)).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def sample(scans):
    run = scans.parent / "run"
    succeed(f"train --recipe tiny --data {scans} --class-conditional --steps 1 --num-samples 0 --out {run}")
    return f"sample {run} --steps 2"


def table(folder):
    with Path(folder, "metadata.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_torchvision_and_hugging_face_read_the_set_after_a_second_command(sample):
    from datasets import load_dataset

    succeed(f"{sample} --per-class 2 --out set --grid")
    succeed(f"{sample} --per-class 1 --class rare --seed 1 --out set")
    by_folder = ImageFolder("set")
    assert Counter(by_folder.classes[target] for target in by_folder.targets) == {"benign": 2, "%3D1+1": 2, "rare": 3}
    by_table = load_dataset("imagefolder", data_dir="set", split="train", cache_dir="cache")
    assert len(by_table) == 7
    for row in by_table:
        notes = row["image"].info
        assert Path(row["image"].filename).parent.name == row["label"]
        assert [notes[key] for key in ("seed", "index", "checkpoint")] == [
            str(row["seed"]),
            str(row["index"]),
            "model-1.pt",
        ]


def test_a_class_has_its_own_noise_and_the_same_pictures_however_it_is_asked_for(sample):
    succeed(f"{sample} --per-class 2 --out all --batch-size 1")
    for name in ("benign", "rare"):
        succeed(f"{sample} --class {name} --count 2 --out {name} --batch-size 1")
        succeed(f"{sample} --class {name} --count 1 --out same-{name} --no-noise-by-class")
        for alone, among in zip(sorted(Path(name).glob("*.png")), sorted(Path("all", name).iterdir()), strict=True):
            assert np.array_equal(pixels(alone), pixels(among))

    def correlation(prefix):
        return np.corrcoef([pixels(f"{prefix}{name}/sample-000000.png").ravel() for name in ("benign", "rare")])[0, 1]

    assert abs(correlation("")) < 0.3 and correlation("same-") > 0.9


def test_a_table_survives_a_spreadsheet_and_deleted_files_and_another_is_refused(sample, refused):
    succeed(f"{sample} --per-class 1 --out set")
    first, second, third = Path("set/metadata.csv").read_text().splitlines()[1:]
    lines = [Path("set/metadata.csv").read_text().splitlines()[0] + ",note", f"{first},café", second, third]
    Path("set/metadata.csv").write_bytes("\r\n".join(lines).replace(",", ";").encode("utf-8-sig"))
    Path("set", second.partition(",")[0]).unlink()
    succeed(f"{sample} --per-class 1 --seed 1 --out set")
    assert [row["note"] for row in table("set")] == ["café", "", "", "", ""]
    Path("mine").mkdir()
    Path("mine/metadata.csv").write_text("file_name,label\n")
    assert "not written by `sample`" in refused(f"{sample} --per-class 1 --out mine")
    assert list(Path("mine").iterdir()) == [Path("mine/metadata.csv")]


def test_a_tiff_sample_counts_once_and_is_never_lost(refused):
    for number, bands in enumerate(np.random.default_rng(0).integers(0, 4000, (4, 8, 8, 6), np.uint16)):
        Path(f"data/{number % 2}").mkdir(parents=True, exist_ok=True)
        write_tiff(f"data/{number % 2}/{number}.tif", bands)
    succeed("train --recipe tiny --data data --class-conditional --steps 1 --sample-steps 2 --num-samples 0 --out run")
    for seed in range(2):
        succeed(f"sample run --per-class 1 --seed {seed} --out set")
    files = [f"{number % 2}/sample-{number:06}.tif" for number in range(4)]
    assert [row["file_name"] for row in table("set")] == files
    assert sorted(Path(path) for path, _ in ImageFolder("set").samples) == sorted(Path("set", name) for name in files)

    succeed("sample run --count 1 --out drawn")
    Path("drawn/sample-000000.png").unlink()
    succeed("sample run --count 1 --out drawn")
    assert Path("drawn/sample-000001.tif").exists()
    assert "is an input" in refused("sample run --count 1 --image drawn/sample-000000.tif --overwrite --out drawn")


def test_overwriting_a_set_tells_of_what_is_left_from_before(sample, capsys):
    succeed(f"{sample} --per-class 1 --out set")
    succeed(f"{sample} --per-class 1 --out set --overwrite")
    assert "from before" not in capsys.readouterr().err
    succeed(f"{sample} --per-class 1 --class rare --out set --overwrite")
    assert "from before" in capsys.readouterr().err


def test_any_class_gets_a_folder_of_its_own_inside_the_set():
    names = ["cat", "Cat", "../up", "a/b", "CON", ".hidden", "x" * 300, "x" * 301, "-1", "猫"]
    folders = class_folders(names)
    assert len({name.casefold() for name in folders.values()}) == len(names)
    assert all(Path(name).name == name and name[0] != "." and len(name) < 64 for name in folders.values())
    assert [folders[name] for name in ("-1", "猫", "CON")] == ["-1", "猫", "%43ON"]


def test_a_grid_names_its_rows(sample):
    succeed(f"{sample} --count 6 --out drawn --grid")
    with Image.open("drawn/grid.png") as grid:
        margin = np.array(grid.convert("L"))[1:31, 22:]
    ink = (margin < 128).reshape(3, 10, -1).any(1)
    assert ink.any(1).all() and ink[1].nonzero()[0].max() > ink[2].nonzero()[0].max()  # benign is longer than rare


def test_rare_classes_are_repeated_but_not_without_limit(scans):
    assert np.bincount(balanced(np.repeat([0, 1, 2], [9, 3, 1]), 4)).tolist() == [1] * 9 + [3] * 3 + [4]
    for repeats, expected in ((4, [6, 6, 4]), (1, [3, 6, 1])):
        flags = {"data": str(scans), "recipe": "tiny", "class_conditional": True, "class_repeats": repeats}
        stream = trainer_for(**flags, dry_run=True)._run.feed._stream
        batch = stream.batch_at(0, 1, range(len(stream)), len(stream), torch.device("cpu"))
        assert batch.condition.class_ids.bincount().tolist() == expected
