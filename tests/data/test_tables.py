"""Parquet files and Hugging Face datasets: configs, splits, zipped images and the column of images."""

import io
import tarfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from ddpm_trainer import TrainerError
from tests.data.layouts import Reading, picture, write


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return file.getvalue()


def greys(read):
    return (read.store.pixels[:, 0, 0, 0] - 100).tolist()


def test_a_mask_is_not_taken_for_the_image_and_the_column_can_be_chosen():
    write("", {"a.parquet": parquet(mask=[picture(1)], pixel_values=[picture(2)])})
    assert greys(Reading()) == [2] and "pixel_values, and not from mask" in Reading().notes
    assert greys(Reading(image_column="mask")) == [1]
    assert "has no column photo" in Reading(image_column="photo").faults


def test_a_column_of_splits():
    write("", {"a.parquet": parquet(image=list(map(picture, range(3))), split=["train", "dev", "extra"])})
    assert Reading().names == ["0", "1"] and Reading().held_out == ["1"] and "Left out: extra" in Reading().notes


def test_metadata_as_parquet_beside_images():
    write("a.png", {"metadata.parquet": parquet(file_name=["a.png"], text=["a kite"])})
    assert Reading().captions == {"a.png": "a kite"}


def test_the_index_beside_a_shard_is_no_fault():
    write("1.png", place="loose")
    write("", {"7.parquet": parquet(key=["1"], status=["success"])})
    with tarfile.open("data/7.tar", "w") as shard:
        shard.add("loose/1.png", "1.png")
    assert len(Reading().names) == 1 and not Reading().faults and "7.parquet" in Reading().notes


def test_a_hub_dataset_whose_images_are_in_a_zip():
    write("1.ppm 2.ppm", place="hub/images.zip")
    read = Reading("hf:hub")
    assert sorted(greys(read)) == [0, 1] and not read.faults


def test_a_config_is_asked_for_and_only_its_training_split_trains():
    def config(name, splits):
        files = "".join(f"  - split: {split}\n    path: {name}/{split}.parquet\n" for split in splits)
        return f"- config_name: {name}\n  data_files:\n{files}"

    splits = {"train": 0, "extra": 1, "eval": 2}
    tables = {f"big/{split}.parquet": parquet(image=[picture(number)]) for split, number in splits.items()}
    card = f"---\nconfigs:\n{config('big', splits)}{config('small', ['train'])}---\n"
    write("", tables | {"small/train.parquet": parquet(image=[picture(9)]), "README.md": card}, "several")
    with pytest.raises(TrainerError, match=r"--hf-config.*big.*small"):
        Reading("hf:several")
    read = Reading("hf:several", hf_config="big")
    assert greys(read) == [0, 2] and read.held_out == ["eval/0.arrow/0"] and "Left out: extra" in read.notes


def test_a_revision_reaches_the_library(monkeypatch):
    asked = []
    monkeypatch.setattr("datasets.load_dataset", lambda *names, revision: asked.append((*names, revision)) or {})
    assert not Reading("hf:owner/name@v2").names and asked[0] == ("owner/name", None, "v2")


@pytest.mark.parametrize("column", [None, "caption"])
def test_captions_inside_a_webdatasets_json_are_found_through_hugging_face(column):
    Path("set").mkdir()
    with tarfile.open("set/train.tar", "w") as shard:
        shard.add(write("0.png 1.png", {f"{n}.json": f'{{"caption": "kite {n}", "width": 8}}' for n in (0, 1)}), "")
    assert list(Reading("hf:set", caption_column=column).captions.values()) == ["kite 0", "kite 1"]


def test_a_run_of_release_2_does_not_find_captions_inside_a_column():
    write("", {"a.parquet": parquet(image=[picture(0)], json=[{"caption": "kite"}])})
    assert [len(Reading(splits_by_file=is_old).captions) for is_old in (True, False)] == [0, 1]
