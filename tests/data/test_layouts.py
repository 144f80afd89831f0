"""Data sets as they are published: tables by any name, splits, companions, and what is said of each guess."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import PngImagePlugin

from ddpm_trainer import TrainerError
from ddpm_trainer.data.inspection import near_twins
from tests.data.layouts import Reading, encoded, npy, npz, picture, ramp, write
from tests.helpers import succeed

TWO = "00/a.png 01/b.png"
STACK = np.full((2, 8, 8, 3), 200, np.uint8)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("dataset.json", json.dumps({"labels": [["00/a.png", 7], ["01/b.png", 3]]})),
        ("labels.json", json.dumps({"a.png": 7, "b.png": 3})),
        ("index.json", json.dumps({"version": 2, "data": [{"img": "a", "class": 7}, {"img": "b", "class": 3}]})),
        ("train.csv", "image_id,label\na,7\nb,3\n"),
        ("meta/answers.tsv", "label\tpic\n7\t00/a.png\n3\t01/b.png\n"),
        ("list.txt", "2\n00/a.png 7\n01/b.png 3\n"),
        ("rows.jsonl", '{"id": "a", "label": 7}\n{"id": "b", "label": 3}'),
    ],
)
@pytest.mark.parametrize("place", ["data", "data.zip"])
def test_labels_in_a_table_of_any_name_and_shape(name, content, place):
    read = Reading(write(TWO, {name: content}, place))
    assert read.labels == {"00/a.png": "7", "01/b.png": "3"} and not read.faults
    assert f"{name} is read for the labels of 2" in read.notes and "--metadata" in read.notes
    assert Reading(place, metadata="none").labels == {"00/a.png": "00", "01/b.png": "01"}


COCO = {
    "images": [{"id": 5, "file_name": "a.png"}, {"id": 6, "file_name": "b.png"}],
    "annotations": [{"image_id": 6, "caption": "a blue hat"}, {"image_id": 5, "caption": "a red kite"}],
}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("annotations/captions.json", json.dumps(COCO)),
        ("metadata.json", json.dumps({"C:\\x\\a.png": {"caption": "a red kite"}, "b": {"caption": "a blue hat"}})),
        ("texts.json", json.dumps({"a.png": ["a red kite", "a toy"], "b.png": "a blue hat"})),
        ("tokens.txt", "a.png#0\ta red kite\na.png#1\ta toy\nb.png#0\ta blue hat\n"),
        ("a.json_export/metadata.csv", "file_name,text\na.png,a red kite\nb.png,a blue hat\n"),
    ],
)
def test_captions_in_a_table_of_any_name_and_shape(name, content):
    read = Reading(write(TWO, {name: content}))
    assert read.captions == {"00/a.png": "a red kite", "01/b.png": "a blue hat"} and not read.faults


def test_a_table_of_attributes_is_named_and_then_read_by_its_column(capsys):
    write("faces/1.png faces/2.png", {"attributes.txt": "2\nBald Young\n1.png -1  1\n2.png  1  1\n"})
    succeed("train --data data --class-conditional --recipe tiny --dry-run")
    said = capsys.readouterr().err
    assert "attributes.txt lists images, but is not read" in said and "the one class faces" in said
    assert Reading(label_column="bald").labels == {"faces/1.png": "-1", "faces/2.png": "1"}


def test_the_column_of_files_is_guessed_aloud_or_chosen():
    write("1.png 2.png", {"metadata.csv": "id,twin,label\n1,2,cat\n2,1,dog\n"})
    assert Reading().labels == {"1.png": "cat", "2.png": "dog"} and "column id" in Reading().notes
    assert Reading(image_column="twin").labels == {"1.png": "dog", "2.png": "cat"}


def test_text_that_is_no_table_of_the_images_is_named_and_changes_nothing():
    others = {"names.json": '{"0": "cat", "1": "dog"}', "README.txt": "Hello", "classes.txt": "0 cat\n1 dog\n"}
    read = Reading(write("0.png 1.png", others | {"sample_submission.csv": "file,label\n0.png,0\n1.png,0\n"}))
    assert not read.labels and not read.faults and "3 text file(s) are not read" in read.notes


def test_a_few_rows_do_not_displace_the_folders():
    read = Reading(write("cat/1.png cat/2.png dog/3.png", {"doubts.csv": "file,label\n1.png,fox\n"}))
    assert list(read.labels.values()) == ["cat", "cat", "dog"] and "folders give the classes" in read.notes


@pytest.mark.parametrize("table", ["labels.csv", "data/labels.csv"])
def test_a_table_beside_an_archive_is_named_and_read_on_request(table):
    write("a.png", place="data/images.zip")
    Path("data/labels.csv").write_text("file,label\na.png,cat\n")
    assert "labels.csv. --metadata" in Reading().notes
    assert Reading(metadata=table).labels == {"a.png": "cat"}
    Path("data/labels.csv").write_text("file,label\na.png,lynx\n")
    assert Reading("data/images.zip", metadata="data/labels.csv").labels == {"a.png": "lynx"}


def test_a_chosen_table_or_split_that_is_not_there_is_a_fault():
    faults = Reading(write("train/a.png test/b.png"), metadata="lables.csv", val_split="dev").faults
    assert "--metadata lables.csv is not" in faults and "--val-split dev is not among the splits: test, train" in faults


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("my_train/my_train/{}/1.png", "my_test/my_test/{}/1.png"),
        ("set/Training/{}/1.png", "set/Validation/{}/1.png"),
        ("train2014/{}/1.png", "val2017/{}/1.png"),
        ("{}/trainset/1.png", "{}/devset/1.png"),
        ("train_{}/1.png", "eval_{}/1.png"),
        ("{}/train_1.png", "{}/test_1.png"),
    ],
)
def test_splits_under_other_names_and_in_other_places(training, held_out):
    names = [pattern.format(label) for pattern in (training, held_out) for label in ("cat", "dog")]
    read = Reading(write(" ".join(names)))
    assert read.held_out == names[2:] and "--no-splits" in read.notes
    assert read.labels == dict(zip(names, ["cat", "dog"] * 2, strict=True))
    assert not Reading(splits=False).held_out


@pytest.mark.parametrize(
    "tables",
    [
        {"metadata.csv": "file_name,label,split\na.png,1,Training\nb.png,1,PublicTest\n"},
        {"rows.csv": "name,is_valid\na.png,False\nb.png,True\n"},
        {"list_eval_partition.txt": "a.png 0\nb.png 2\n"},
        {"sets/trainval.txt": "a\nb\n", "sets/val.txt": "b\n"},
        {"splits.json": '{"train": ["a.png"], "val": ["b.png"]}'},
    ],
)
def test_splits_in_a_column_or_in_lists(tables):
    read = Reading(write("a.png b.png", tables))
    assert read.names == ["a.png", "b.png"] and read.held_out == ["b.png"] and "split" in read.notes


def test_a_table_of_one_split_finds_its_own_among_namesakes():
    read = Reading(write("test_images/1.png train_images/1.png", {"train.csv": "id,label\n1,cat\n"}))
    assert read.labels == {"train_images/1.png": "cat"} and read.held_out == ["test_images/1.png"]


def test_classes_that_only_sound_like_splits_stay_classes():
    read = Reading(write("bullet_train/1.png test_tube/1.png cat/1.png dog/1.png"))
    assert len(read.store.classes) == 4 and not read.held_out and "test_tube. --val-split" in read.notes


@pytest.mark.parametrize("suffix", ["/1.png", ".npy"])
def test_a_split_of_no_known_kind_is_left_out_until_it_is_chosen(suffix):
    content = npy(STACK[:1]) if suffix == ".npy" else picture(0)
    write("", {split + suffix: content for split in ("train", "dev", "extra")})
    assert len(Reading().names) == 2 and "Trained on: train. Held out: dev. Left out: extra." in Reading().notes
    chosen = Reading(train_split="train,dev", val_split="extra")
    assert len(chosen.names) == 3 and [name[:5] for name in chosen.held_out] == ["extra"]


def test_each_split_of_an_npz_gets_its_own_labels_in_any_case():
    splits = {"Train": [0, 1], "Test": [2, 3], "Val": [4, 5]}
    arrays = {f"X_{split}": STACK for split in splits} | {f"Y_{split}": labels for split, labels in splits.items()}
    read = Reading(write("", {"d.npz": npz(**arrays)}))
    assert [read.labels[f"X_{split}/0"] for split in splits] == ["0", "2", "4"] and len(read.held_out) == 4


@pytest.mark.parametrize(
    ("image", "companion"),
    [
        ("v1.jpg", "v1-masklabel.png"),
        ("scan (1).png", "scan (1)_mask_2.png"),
        ("a.jpg", "thumb_a.jpg"),
        ("a.jpg", "a-150x150.jpg"),
        ("cat/a.jpg", "cat/thumbnails/a.jpg"),
        ("JPEGImages/1.jpg", "SegmentationClass/1.png"),
        ("face-masks/images/1.jpg", "face-masks/masks/1.png"),
        ("cat/1.jpg", "preview.jpg"),
    ],
)
def test_companions_are_passed_over_aloud(image, companion):
    read = Reading(write("", {image: picture(0), companion: picture(1)}))
    assert read.names == [image] and f"such as {companion}. --use-images all" in read.notes
    assert len(Reading(use_images="all").names) == 2


def test_a_class_called_mask_is_no_companion():
    assert len(Reading(write("mask/1.png no_mask/1.png hat/1.png")).store.classes) == 3


def test_a_row_names_its_companions_and_images_without_a_row_are_counted():
    row = {"source": "edges/1.png", "target": "photos/1.png", "prompt": "a kite"}
    read = Reading(write("edges/1.png photos/1.png photos/2.png", {"metadata.jsonl": json.dumps(row)}))
    assert read.names == ["photos/1.png", "photos/2.png"] and "1 image(s) have no row" in read.notes
    assert Reading(use_images="listed").names == ["photos/1.png"]


def test_the_lines_of_a_caption_are_joined_aloud_or_the_first_is_taken():
    read = Reading(write("a.png", {"a.txt": "\nkite, sky\nA kite.\n"}))
    assert read.captions == {"a.png": "kite, sky A kite."} and "--caption-lines first" in read.notes
    assert Reading(caption_lines="first").captions == {"a.png": "kite, sky"}


def test_repeat_counts_are_named_and_another_trainers_cache_is_not_advised():
    notes = Reading(write("20_fox/a.png", {"20_fox/a_0512x0512_sd.npz": npz(latents=np.zeros((4, 8, 8)))})).notes
    assert "Repeat counts are not followed" in notes and "cache" in notes and "pattern" not in notes


def test_labels_that_are_near_twins_get_a_message(capsys):
    assert not list(near_twins(["1", "-1", "1-2", "12", "C", "C++"]))
    write("1.png 2.png 3.png", {"metadata.csv": "file,label\n1.png,Red fox\n2.png,red_fox.\n3.png,owl\n"})
    for command in ("check-data data", "train --data data --class-conditional --recipe tiny --dry-run"):
        succeed(command)
        assert "'Red fox' = 'red_fox.'" in "".join(capsys.readouterr())


def test_one_grey_array_a_file_with_its_folder_as_its_class():
    read = Reading(write("", {"cat/1.npy": npy(ramp(0, 255, np.uint8)), "dog/1.npz": npz(a=ramp(9, 99, np.uint8))}))
    assert list(read.labels.values()) == ["cat", "dog"]
    assert np.array_equal(read.store.pixels[0, ..., 0], ramp(0, 255, np.uint8))


def test_a_png_with_long_metadata_is_an_image():
    info = PngImagePlugin.PngInfo()
    info.add_text("history", "undo " * 400_000, zip=True)
    assert Reading(write("", {"a.png": encoded(STACK[0], "PNG", pnginfo=info)})).names == ["a.png"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("batch_1", pickle.dumps({}), "pickle.*--data cifar10"),
        ("IM0001", bytes(128) + b"DICM", "DICOM.*PNG"),
        ("set.h5", b"\x89HDF\r\n\x1a\n", "HDF5.*npy"),
        ("a.tfrecord", b"\x01\x02", "TFRecord"),
    ],
)
def test_a_format_that_is_not_read_is_named_with_a_way_on(name, content, words, refused):
    write("", {name: content})
    assert re.search(words, refused("train --data data --dry-run"))


def test_dropped_transparency_is_named():
    clear, opaque = (encoded(np.full((8, 8, 4), alpha, np.uint8), "PNG") for alpha in (100, 255))
    write("", {"clear.png": clear, "opaque.png": opaque})
    assert "1 image(s) have transparency" in Reading().notes and "--channels 4" in Reading().notes
    assert not Reading(channels=4).notes


def test_the_nearest_filter_keeps_the_levels_of_pixel_art():
    write("", {"a.png": encoded(np.eye(8, dtype=np.uint8) * 255, "PNG")})
    assert np.unique(Reading(image_size=20, resize_filter="nearest").store.pixels).tolist() == [0, 255]


def test_braces_list_alternatives_and_may_be_part_of_a_name():
    write("a/1.png b/2.png c/3.png {x,y}/4.png")
    assert Reading("data/{a,c}/*.png").names == ["a/1.png", "c/3.png"]
    assert Reading("data/{x,y}/*.png").names == ["4.png"]
    for pattern, complaint in (("{0..99999999999}.tar", "limit"), ("data/{a", "unpaired")):
        with pytest.raises(TrainerError, match=complaint):
            Reading(pattern)


def test_a_fault_is_listed_once():
    assert Reading(write("a.png", {"a.txt": bytes(2**20 + 1)})).faults == "a.txt is over the limit of 1 MiB"


def test_the_readers_flags_are_stored_and_hold_on_resume(capsys):
    write("one/a.png one/b.png two/c.png", {"t.lst": "a.png cat\nb.png dog\n"})
    flags = "--train-split one --val-split two --metadata data/t.lst --text-encoding latin1 --value-range=-5,5"
    succeed(f"train --recipe tiny --data data --out run --class-conditional --steps 1 --num-samples 0 {flags}")
    succeed("train --out run --steps 2")
    said = capsys.readouterr().out
    assert said.count("2 images of 8x8x1 in 2 classes, 1 held out") == 2
    assert set(re.findall(r"(\w+) changed", said)) <= {"steps", "save_every"}


def test_another_trainers_project_gives_only_its_subject():
    write("img/20_zork/1.png img/20_zork/2.png img/20_zork/1-condlabel.png reg/1_dog/1.png model/sample/e1.png")
    assert Reading().names == ["img/20_zork/1.png", "img/20_zork/2.png"]
    assert "2 picture(s) in folders for regularisation images or old samples are passed over" in Reading().notes
    assert len(Reading(use_images="all").names) == 5


@pytest.mark.parametrize(
    ("pictures", "words"),
    [
        ("train/blank/1.png train/sample/2.png", "old samples are trained on"),
        ("1.png 1_uv.png", "with _uv added"),
        ("train/1.png train_labels/1_L.png", "named like masks"),
        ("a/1.png aannot/1.png", "named like masks"),
    ],
)
def test_what_may_as_well_be_data_trains_with_a_note(pictures, words):
    read = Reading(write(pictures))
    assert len(read.names) == 2 and words in read.notes


@pytest.mark.parametrize("packed", [False, True])
def test_one_hot_labels_are_labels(packed):
    arrays = {"images": np.zeros((6, 8, 8), np.uint8), "labels": np.eye(3)[[2, 0, 1, 1, 0, 2]]}
    write("", {"a.npz": npz(**arrays)} if packed else {f"{key}.npy": npy(array) for key, array in arrays.items()})
    assert "".join(Reading().labels.values()) == "201102"


@pytest.mark.parametrize(
    ("shape", "layout", "stored", "is_guessed"),
    [
        ((32, 32, 6), None, (1, 32, 32, 6), True),
        ((24, 40, 6), None, (1, 24, 40, 6), True),
        ((6, 32, 32), None, (6, 32, 32, 1), True),
        ((6, 32, 32), "chw", (1, 32, 32, 6), False),
        ((40, 16, 16), None, (40, 16, 16, 1), False),
        ((5, 16, 16, 2), None, (5, 16, 16, 2), True),
        ((5, 7, 16, 16), None, (5, 16, 16, 7), True),
    ],
)
def test_an_array_is_never_reshaped_by_a_silent_guess(shape, layout, stored, is_guessed):
    read = Reading(write("", {"a.npy": npy(np.full(shape, 99, np.uint8))}), array_layout=layout)
    assert (read.store.values.shape, "--array-layout" in read.notes) == (stored, is_guessed)


@pytest.mark.parametrize(("in_colour", "channels"), [(1, 1), (4, 3)])
def test_a_set_that_is_grey_but_for_a_few_files_is_grey(in_colour, channels, capsys):
    red = encoded(np.full((8, 8, 3), (200, 0, 0), np.uint8), "PNG")
    write(" ".join(f"{number}.png" for number in range(30)), {f"red{number}.png": red for number in range(in_colour)})
    succeed("train --data data --recipe tiny --dry-run")
    out, err = capsys.readouterr()
    assert f"8x8x{channels}" in out and ("1 image(s) lose their colour, such as red0.png" in err) == (channels == 1)


@pytest.mark.parametrize(("images", "targets", "count"), [(STACK, (2, 14), 2), (STACK[0], (8, 8), 1)])
def test_an_npz_with_several_findings_to_an_image_or_with_a_mask_is_read_without_classes(images, targets, count):
    read = Reading(write("", {"a.npz": npz(images=images, labels=np.ones(targets, np.uint8))}))
    assert (len(read.names), read.labels) == (count, {})


DATASET_TOML = """
[[datasets]]
resolution = 16
subsets = [
  {image_dir = "img/3_zork", num_repeats = 3}, {image_dir = "img/1_x"}, {image_dir = "reg/1_dog", is_reg = true},
]
"""


@pytest.mark.parametrize(("place", "size"), [("data", "8x8"), ("data/dataset.toml", "16x16")])
def test_check_data_shows_a_kohya_project_as_a_fine_tune_reads_it(place, size, capsys, refused):
    write("img/3_zork/1.png img/1_x/2.png img/unused/3.png reg/1_dog/4.png", {"dataset.toml": DATASET_TOML})
    succeed(f"check-data {place}")
    said = capsys.readouterr().out
    assert f"2 usable images; the model would see them at {size}" in said and "not followed" not in said
    assert "3_zork: images, with 3 repeat(s)" in said and "1_dog: class images" in said
    assert "inside the data" in refused(f"check-data {place} --sheet data/reg/1_dog/sheet.png")
    assert "text-to-image" in refused("train --data data/dataset.toml")
