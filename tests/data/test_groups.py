"""Near duplicates and --group-by: what `check-data` shows of them, and that none crosses the split."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ImageOps

from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.data import groups
from ddpm_trainer.data.dataset import DataReader
from tests.helpers import assert_same_run, succeed
from tests.scenes import scene

TRAIN = "train --recipe tiny --num-samples 0 --data data"


def save(picture, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)


def write_with_twins(folder, seeds):
    for seed in seeds:
        save(scene(seed), f"{folder}/{seed}_first.png")
        save(scene(seed), f"{folder}/{seed}_tagged.png", dpi=(300, 300))
        save(ImageOps.mirror(scene(seed)).point(lambda value: 0.9 * value), f"{folder}/{seed}_darker.jpg")


def write_patients(count=12, each=4):
    for seed in range(count * each):
        save(scene(seed), f"data/{seed // each}_scan-{seed}.png")


def sides(share=0.3, said=None, val_data=None, **reading):
    """The numbers that begin the names on each side, and the dataset."""
    usage = UsageOptions(held_out=share, val_data=val_data)
    dataset = DataReader(print if said is None else said.append).dataset(ReadingOptions(data="data", **reading), usage)

    def numbers(examples):
        return {Path(examples.store.names()[row]).name.split("_")[0] for row in examples.rows} if examples else set()

    return numbers(dataset.training), numbers(dataset.held_out), dataset


def test_twins_stay_on_one_side_and_count_once():
    write_with_twins("data", range(30))
    training, held_out, dataset = sides()
    assert held_out and not training & held_out and len(training | held_out) == 30
    assert len(dataset.training) == 3 * len(training) == 3 * len(dataset.training.independent)


def test_the_split_does_not_depend_on_names_or_on_other_images():
    write_with_twins("data", range(20))
    before = sides()[1]
    for path in list(Path("data").iterdir()):
        path.rename(path.with_stem(f"{path.stem.split('_')[0]}_{path.stem[::-1]}"))
    write_with_twins("data", range(20, 30))
    assert {number for number in sides()[1] if int(number) < 20} == before


def test_check_data_lists_them(capsys):
    write_with_twins("data", [0])
    for seed in range(1, 9):
        save(scene(seed), f"data/{seed}.png")
    succeed("check-data data")
    said = capsys.readouterr().out
    assert "0_first.png = 0_tagged.png" in said and "0_darker.jpg ~ 0_first.png ~ 0_tagged.png" in said
    assert "9 groups, the largest of 3" in said


def test_they_are_looked_for_once(monkeypatch):
    write_with_twins("data", range(8))
    before = sides()[:2]
    monkeypatch.setattr(groups, "find_twins", None)
    assert sides()[:2] == before


def test_a_run_keeps_its_groups_if_a_later_search_finds_others(monkeypatch):
    write_with_twins("data", range(10))
    job = f"{TRAIN} --image-size 16 --held-out 0.3 --steps 4"
    succeed(f"{job} --out whole")
    succeed(f"{job} --out run --stop-at-step 2")
    monkeypatch.setattr(groups, "find_twins", lambda thumbnails: np.arange(len(thumbnails)))
    succeed(f"{job} --out run --cache-dir another")
    assert_same_run("whole", "run")


@pytest.mark.parametrize("apart", [False, True])
def test_a_held_out_twin_of_a_training_image_is_left_out_of_validation(apart):
    write_with_twins("data/train", range(10))
    folder = "other" if apart else "data/test"
    for seed in (3, 20, 21):
        save(scene(seed), f"{folder}/{seed}_again.jpg")
    _, held_out, _ = sides(0, said := [], val_data=folder if apart else None)
    assert held_out == {"20", "21"} and re.search(r"1 of the 3 held-out images, such as \S*3_again", said[-1])


def test_validating_on_the_data_itself_is_said_to_leave_nothing():
    write_with_twins("data", range(5))
    assert not sides(0, said := [], val_data="data")[1] and "no validation" in said[-1]


@pytest.mark.parametrize("group_by", ["^[0-9]+", "([0-9]+)_scan", "patient"])
def test_a_patient_stays_on_one_side_and_counts_once(group_by):
    write_patients()
    rows = (f"{path.name},p{path.name.split('_')[0]}\n" for path in sorted(Path("data").iterdir()))
    Path("data/metadata.csv").write_text("file_name,patient\n" + "".join(rows))
    assert set.intersection(*sides()[:2])
    training, held_out, dataset = sides(group_by=group_by)
    assert held_out and not training & held_out
    assert len(dataset.training.independent) == len(training) and len(dataset.training.distinct) == 4 * len(training)


def test_a_patient_in_the_training_data_is_left_out_of_other_validation_data():
    write_patients(4)
    for number in (3, 9):
        save(scene(100 + number), f"other/{number}_scan.png")
    assert sides(0, val_data="other", group_by="^[0-9]+")[1] == {"9"}


def test_two_patients_with_one_picture_in_common_are_one_group():
    write_patients(4)
    shutil.copy("data/0_scan-0.png", "data/1_misfiled.png")
    assert len(sides(0, group_by="^[0-9]+")[2].training.independent) == 3


def test_few_large_groups_still_hold_one_out():
    write_patients(5, each=12)
    assert len(sides(None, group_by="^[0-9]+")[1]) == 1


@pytest.mark.parametrize(
    ("group_by", "words"),
    [("patient", "matches no image's path"), ("scan", "one group scan"), ("'('", "no regular expression")],
)
def test_a_pattern_that_groups_nothing_or_everything_is_refused_before_the_run_begins(refused, group_by, words):
    write_patients(3)
    assert words in refused(f"{TRAIN} --out run --group-by {group_by}") and not Path("run").exists()


def test_images_without_a_group_are_named():
    write_patients(3)
    save(scene(99), "data/stray.png")
    sides(0, said := [], group_by="^[0-9]+")
    assert "1 image(s) no group, such as stray.png" in said[0]


def test_the_groups_of_a_run_cannot_change(refused):
    write_patients(4)
    succeed(f"{TRAIN} --out run --image-size 8 --steps 2 --stop-at-step 1")
    assert "--group-by" in refused("train --out run --group-by ^[0-9]+")
