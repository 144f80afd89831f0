"""Each image gets its own input, cut and mirrored as it is, however the pairs were saved."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from ddpm_trainer import TrainerError
from ddpm_trainer.config.given import from_flags
from ddpm_trainer.core.images import to_bytes
from ddpm_trainer.data.dataset import DataReader
from ddpm_trainer.jobs.data import read_dataset
from tests.helpers import noise_picture, pixels, succeed

COUNT = 5


def negative(picture):
    return Image.fromarray(255 - np.asarray(picture))


def save(picture, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)


def encoded(picture):
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def read(warn=print, **flags):
    return read_dataset(from_flags(flags), DataReader(warn))


def first_batch(dataset, size=40):
    batch = dataset.stream.batch_at(0, 1, range(size), size, torch.device("cpu"))
    return to_bytes(batch.images).int(), to_bytes(batch.condition.input_images).int()


def two_folders(size=(8, 12)):
    for number in range(COUNT):
        save(noise_picture(number, size), f"photos/set/{number}.png")
        save(negative(noise_picture(number, size)), f"maps/set/{number}.bmp")
    return {"data": "photos", "condition_data": "maps"}


def two_archives():
    two_folders()
    return {
        "data": shutil.make_archive("a", "zip", ".", "photos"),
        "condition_data": shutil.make_archive("b", "tar", ".", "maps"),
    }


def side_by_side(side, gap=0):
    for number in range(COUNT):
        image = np.asarray(noise_picture(number, (8, 12)))
        halves = [255 - image, np.zeros((8, gap, 3), np.uint8), image][:: 1 if side == "left" else -1]
        save(Image.fromarray(np.concatenate(halves, axis=1)), f"both/{number}.png")
    return {"data": "both", "condition": side}


def listed(table):
    rows = [{"conditioning_image": f"conditioning/{9 - n}.png", "image": f"images/{n}.png"} for n in range(COUNT)]
    for number, row in enumerate(rows):
        save(noise_picture(number, (8, 12)), f"set/{row['image']}")
        save(negative(noise_picture(number, (8, 12))), f"set/{row['conditioning_image']}")
    Path("set", table).write_text("\n".join(map(json.dumps, rows)))
    return {"data": "set", "condition_column": "conditioning_image"}


def with_roles():
    for number in range(COUNT):
        save(noise_picture(number, (8, 12)), f"all/{number // 2}/{number}_GT_{number % 2}.png")
        save(negative(noise_picture(number, (8, 12))), f"all/{number // 2}/{number}_NOISY_{number % 2}.png")
    return {"data": "all/*/*_GT_*", "condition_data": "all/*/*_NOISY_*"}


def parquet():
    pictures = [noise_picture(number, (8, 12)) for number in range(COUNT)]
    columns = {"before": [encoded(negative(each)) for each in pictures], "after": list(map(encoded, pictures))}
    pyarrow.parquet.write_table(pyarrow.table(columns), "set.parquet")
    return {"data": "set.parquet", "condition_column": "before"}


def arrays():
    images = np.stack([noise_picture(number, (8, 12)) for number in range(COUNT)])
    np.savez("set.npz", before=255 - images, after=images)
    return {"data": "set.npz", "condition_column": "before", "image_column": "after"}


LAYOUTS = {
    "folders": two_folders,
    "words for roles": with_roles,
    "archives": two_archives,
    "left": lambda: side_by_side("left"),
    "right, with a line between": lambda: side_by_side("right", gap=1),
    "metadata": lambda: listed("metadata.jsonl"),
    "a table of another name": lambda: listed("train.jsonl"),
    "parquet": parquet,
    "npz": arrays,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_pairs_mirrored_and_moved_alike(layout):
    flags = LAYOUTS[layout]()
    dataset = read(**flags, strict=True)
    originals = {np.asarray(noise_picture(number, (8, 12))).tobytes() for number in range(COUNT)}
    assert {dataset.training.store.pixels[row].tobytes() for row in dataset.training.rows} == originals

    images, inputs = first_batch(read(**flags, flip=True, shift=2))
    assert torch.equal(inputs, 255 - images)
    assert len(images.unique(dim=0)) > 2 * COUNT


def test_random_crops_of_a_pair_are_at_one_place():
    images, inputs = first_batch(read(**two_folders((20, 30)), crops=True, image_size=8, flip=True))
    assert torch.equal(inputs, 255 - images)
    assert len(images.unique(dim=0)) > 30


@pytest.mark.parametrize("crops", [False, True])
def test_an_input_of_another_size_shape_and_depth_is_cut_at_the_same_place(crops):
    ramp = np.linspace(0, 255, 48).astype(np.uint8)
    save(Image.fromarray(np.tile(ramp, (16, 1))).convert("RGB"), "photos/a.png")
    save(Image.fromarray(np.tile(257 * ramp.astype(np.uint16), (48, 1))), "maps/a.tif")  # squashed to a square
    images, inputs = first_batch(read(data="photos", condition_data="maps", image_size=8, crops=crops))
    assert inputs.shape[1] == 1
    assert (images - inputs).abs().max() <= 2


def test_label_maps_keep_their_colours_and_photographs_are_filtered():
    colours = np.array([[255, 0, 0], [0, 0, 255], [9, 200, 9]], np.uint8)
    labels = np.random.default_rng(0).integers(0, 3, (5, 5)).repeat(7, 0).repeat(7, 1)
    save(Image.fromarray(colours[labels]), "maps/a.png")
    save(noise_picture(0, (35, 35)), "photos/a.png")
    for flags in ({"data": "photos", "condition_data": "maps"}, {"data": "maps", "condition_data": "photos"}):
        said = []
        photo, label_map = first_batch(read(said.append, **flags, image_size=16))[
            :: 1 if flags["data"] == "photos" else -1
        ]
        assert set(map(tuple, label_map[0].flatten(1).T.tolist())) == set(map(tuple, colours.tolist()))
        assert photo.float().std() < 40  # nearest neighbours would leave the noise's 74
        assert any("taken for label maps" in line for line in said)


@pytest.mark.parametrize("last", [3, 255])
def test_a_map_of_class_numbers_is_stretched_to_be_seen(last):
    save(Image.fromarray(np.tile(np.array([0, 1, 2, last], np.uint8), (8, 2))), "maps/a.png")
    save(noise_picture(0), "photos/a.png")
    assert first_batch(read(data="photos", condition_data="maps"))[1].unique().tolist() == [0, 85, 170, 255]


def test_files_in_no_pair_are_named_and_the_rest_keep_their_own_inputs():
    flags = two_folders()
    Path("maps/set/0.bmp").rename("maps/set/zero.bmp")
    save(noise_picture(9, (8, 12)), "maps/set/1.png")
    save(noise_picture(9, (8, 12)), "photos/set/2.webp")
    said = []
    dataset = read(said.append, **flags)
    assert sorted(said) == [
        "skipping: set/0.png has no input",
        "skipping: set/1.png is ambiguous: the inputs set/1.bmp and set/1.png both fit it",
        "skipping: the input set/2.bmp is ambiguous: set/2.png and set/2.webp both fit it",
        "skipping: the input set/zero.bmp has no image",
    ]
    images, inputs = first_batch(dataset)
    assert len(dataset.training) == 2
    assert torch.equal(inputs, 255 - images)
    with pytest.raises(TrainerError, match=r"--strict refuses .* set/0\.png has no input"):
        read(**flags, strict=True)


def test_pairs_are_never_matched_by_order():
    for number in range(3):
        save(noise_picture(number), f"b/{number}.png")
        save(noise_picture(number), f"a/{number + 3}.png")
    with pytest.raises(TrainerError, match=r"named like 0\.png, and the inputs like 3\.png"):
        read(data="b", condition_data="a")


def test_other_folders_make_other_paths():
    save(noise_picture(0), "b/cats/0.png")
    save(noise_picture(0), "a/dogs/0.png")
    with pytest.raises(TrainerError, match="No image has an input"):
        read(data="b", condition_data="a")


def test_a_given_range_holds_for_deep_inputs():
    save(Image.fromarray(np.full((8, 8), 1000, np.uint16)), "maps/a.png")
    save(noise_picture(0), "photos/a.png")
    assert first_batch(read(data="photos", condition_data="maps", value_range="0,5000"))[1].unique().tolist() == [51]


def test_a_changed_input_changes_the_fingerprint():
    flags = two_folders()
    before = read(**flags).spec.usage.fingerprint
    save(noise_picture(99, (8, 12)), "maps/set/3.bmp")
    assert read(**flags).spec.usage.fingerprint != before


def test_validation_data_has_inputs_of_its_own():
    flags = two_folders()
    save(noise_picture(7, (8, 12)), "other/x.png")
    save(negative(noise_picture(7, (8, 12))), "other-maps/x.png")
    held_out = read(**flags, val_data="other", val_condition_data="other-maps").held_out
    batch = held_out.batch(np.array([0]), 0, range(1), 1, torch.device("cpu"))
    torch.testing.assert_close(batch.condition.input_images, -batch.images)
    with pytest.raises(TrainerError, match="--val-condition-data"):
        read(**flags, val_data="other")


def test_check_data_shows_each_input_on_the_left_and_names_the_unmatched(capsys):
    two_folders()
    Path("maps/set/0.bmp").unlink()
    succeed("check-data photos --condition-data maps --dump shown --sheet sheet.png")
    assert "4 pairs" in (out := capsys.readouterr().out)
    assert "set/0.png has no input" in out
    image = np.asarray(noise_picture(3, (8, 12)))
    assert (pixels("shown/set/3.png.png") == np.concatenate([255 - image, image], axis=1)).all()
    assert pixels("sheet.png").shape == (2 * 10, 2 * 26, 3)


def test_the_rule_of_the_names_is_shown_and_stored():
    said = []
    assert read(said.append, **with_roles()).spec.stored()["detected"]["pair_names"] == ["*/*_GT_*", "*/*_NOISY_*"]
    assert said == ["Each image is paired with its input by their names: *_GT_* with *_NOISY_*."]


def test_a_tables_own_pairs_are_not_called_masks():
    said = []
    read(said.append, **listed("prompt.json"), image_column="image")
    assert not said


def reduced_input(pixels, side=16):
    save(Image.fromarray(pixels), "maps/a.png")
    save(noise_picture(0, pixels.shape[:2]), "photos/a.png")
    return first_batch(read(data="photos", condition_data="maps", image_size=side), 1)[1][0, 0].numpy()


@pytest.mark.parametrize(("paper", "ink", "room"), [(255, 0, 255), (0, 255, 0), (0, 1, 0), (255, 0, 0), (10, 20, 30)])
@pytest.mark.parametrize("place", [41, 46])
def test_a_thin_line_stays_whole(paper, ink, room, place):
    """In a drawing, in a map of vessels, beside a filled area, and as one class among others."""
    picture = np.full((128, 128), paper, np.uint8)
    picture[80:, :] = room
    picture[place : place + 2, :] = picture[:80, place : place + 2] = ink
    small = reduced_input(picture)
    assert (np.abs(small[5, :] - small[0, 0]) > 25).all() and (np.abs(small[:10, 5] - small[0, 0]) > 25).all()


@pytest.mark.parametrize(("classes", "dtype"), [(34, np.uint8), (150, np.uint8), (256, np.uint16)])
def test_any_number_of_classes_stay_apart_from_black_to_white(classes, dtype):
    numbers = (np.arange(256).reshape(16, 16) % classes * (3 if dtype == np.uint16 else 1)).astype(dtype)
    small = reduced_input(numbers.repeat(6, 0).repeat(6, 1), 32)[::2, ::2]
    assert (small.min(), small.max(), len(np.unique(small))) == (0, 255, classes)
    assert (small.ravel().argsort(kind="stable") == numbers.ravel().argsort(kind="stable")).all()


def test_no_more_is_held_out_of_a_small_set_than_is_promised():
    for first in range(0, 240, 40):
        for number in range(first, first + 40):
            save(noise_picture(number), f"{first}/{number}.png")
        assert 0 < len(read(data=str(first), condition="grayscale").held_out) <= 6
