"""Bands, 16 bits, masks and several inputs, from the files to the model and back."""

import csv
from pathlib import Path

import numpy as np
import png
import pytest
import tifffile
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from ddpm_trainer import load
from ddpm_trainer.core.images import to_bytes
from tests.data.test_pairs import read, save
from tests.helpers import assert_same_run, names, noise_picture, pixels, succeed

QUICK = "--recipe tiny --batch-size 4 --sample-steps 2"
CPU = torch.device("cpu")


def write_png(path, values):
    height, width, channels = values.shape
    with Path(path).open("wb") as file:
        writer = png.Writer(width, height, greyscale=channels == 1, alpha=channels == 4, bitdepth=16)
        writer.write(file, values.reshape(height, -1))


def read_png(path):
    width, height, rows, _ = png.Reader(bytes=Path(path).read_bytes()).read()
    return np.array(list(rows)).reshape(height, width, -1)


def write_tiff(path, values):
    tifffile.imwrite(path, values, photometric="minisblack", planarconfig="contig", compression="zlib")


def write_planes(path, values):
    tifffile.imwrite(path, np.moveaxis(values, 2, 0), photometric="minisblack", planarconfig="separate")


READERS = {".png": read_png, ".tif": tifffile.imread, ".npy": np.load}
FORMS = {
    "6 bands of bytes": (".npy", np.save, 6, np.uint8, (0, 255)),
    "2 bands of floats": (".npy", np.save, 2, np.float32, (-1, 1)),
    "CT": (".npy", np.save, 1, np.int16, (-1000, 3000)),
    "CT in a TIFF": (".tif", lambda path, values: tifffile.imwrite(path, values[..., 0]), 1, np.int16, (-1000, 3000)),
    "grey PNG": (".png", write_png, 1, np.uint16, (0, 65535)),
    "12 bits in an RGB PNG": (".png", write_png, 3, np.uint16, (0, 4095)),
    "4 bands in a TIFF": (".tif", write_tiff, 4, np.uint16, (100, 10_000)),
    "6 planes of a TIFF": (".tif", write_planes, 6, np.float32, (0, 1)),
}


def write_set(form, folder="data", size=(16, 16), count=6):
    suffix, write, channels, dtype, ends = FORMS[form]
    images = np.random.default_rng(0).uniform(*ends, (count, *size, channels)).astype(dtype)
    images[:, 0, :2] = np.array(ends)[:, None]
    Path(folder).mkdir()
    for number, image in enumerate(images):
        write(f"{folder}/{number}{suffix}", image)
    return images


def unit(values, form):
    black, white = FORMS[form][4]
    return (values.astype(float) - black) / (white - black)


def examples_of(dataset):
    order = dataset.training.rows.argsort()
    return dataset.training.batch(order, 0, range(len(order)), len(order), CPU)


@pytest.mark.parametrize("form", FORMS)
def test_every_channel_and_every_bit_reaches_the_model_and_is_resized_alike(form):
    expected = torch.tensor(unit(write_set(form), form)).float().movedim(3, 1)
    torch.testing.assert_close(examples_of(read(data="data")).images / 2 + 0.5, expected, atol=1 / 65535, rtol=0)
    halved = examples_of(read(data="data", image_size=8, resize_filter="box")).images / 2 + 0.5
    step = 1 / 255 if FORMS[form][3] == np.uint8 else 1 / 65535
    torch.testing.assert_close(halved, torch.nn.functional.avg_pool2d(expected, 2), atol=step, rtol=0)


@pytest.mark.parametrize("form", FORMS)
def test_a_set_trains_resumes_to_the_bit_and_comes_back_in_its_own_form(form):
    images, suffix = write_set(form), FORMS[form][0]
    for out, stop in (("whole", 2), ("broken", 1), ("broken", 2)):
        succeed(f"train {QUICK} --data data --steps 2 --stop-at-step {stop} --num-samples 1 --flip --out {out}")
    assert_same_run("whole", "broken")

    succeed("sample whole --count 1 --grid --out drawn")
    assert set(names("drawn")) == {"grid.png", "sample-000000.png", f"sample-000000{suffix}"}
    drawn = np.atleast_3d(READERS[suffix](f"drawn/sample-000000{suffix}"))
    assert (drawn.shape, drawn.dtype) == (images.shape[1:], images.dtype)
    assert np.abs(unit(drawn, form) - load("whole").sample(1)[0].movedim(0, 2).numpy()).max() < 1 / 255
    assert images.dtype == np.uint8 or len(np.unique(np.round(255 * unit(drawn, form) % 1, 2))) > 10


@pytest.mark.parametrize("form", ["CT", "4 bands in a TIFF"])
def test_inpainting_gives_back_the_very_values_around_the_hole(form):
    images, suffix = write_set(form), FORMS[form][0]
    succeed(f"train {QUICK} --data data --condition mask --image-size 8 --steps 1 --num-samples 2 --out run")
    Image.fromarray(hole := np.pad(np.ones((4, 4), bool), 6)).save("hole.png")
    succeed(f"sample run --input data/0{suffix} --mask hole.png --out out")
    assert ((np.atleast_3d(READERS[suffix](f"out/0{suffix}")) != images[0]).any(axis=2) == hole).all()


def test_bands_are_upscaled_scored_and_exported(features):
    write_set("6 bands of bytes")
    succeed(f"train {QUICK} --data data --condition downscale:2 --degrade --steps 1 --num-samples 1 --out run")
    succeed(f"evaluate run --count 4 {features}")
    succeed("export run --out export")
    succeed("sample export --input data --out out")
    assert np.load("out/5.npy").shape == (32, 32, 6)


def test_an_image_with_other_bands_is_named():
    write_set("6 bands of bytes")
    np.save("data/odd.npy", np.zeros((16, 16, 5), np.uint8))
    said = []
    assert len(read(said.append, data="data").training) == 6
    assert "skipping: odd.npy has 5 channel(s), and the images are read with 6" in said


@pytest.mark.parametrize("crops", ["--crops --image-size 8", ""])
def test_several_inputs_of_different_kinds_condition_one_model(crops, refused):
    bands, heights = write_set("6 bands of bytes", "bands"), write_set("CT", "heights")
    for number in range(6):
        save(
            Image.fromarray(np.round(255 * unit(heights[number, ..., 0], "CT")).astype(np.uint8)),
            f"data/{number}_y.png",
        )
    flags = {"data": "data", "condition_data": "bands", "more_condition_data": ["heights"]}
    expected = np.concatenate([bands / 255, unit(heights, "CT")], axis=3)
    given = examples_of(read(**flags)).condition.input_images
    assert np.abs(given.movedim(1, 3).numpy() / 2 + 0.5 - expected).max() < 1 / 65535

    train = f"train {QUICK} --data data --condition-data bands --more-condition-data heights --steps 2 {crops}"
    succeed(f"{train} --num-samples 1 --stop-at-step 1 --out run")
    succeed("sample run --input bands --more-input heights --out out")
    assert np.abs(pixels("out/3.png") - pixels("data/3_y.png")).mean() < 3  # by the regression on the last input
    assert "--more-input" in refused("sample run --input bands --out other")
    succeed("export run --out export")
    assert b"heights" not in Path("export/model.safetensors").read_bytes()
    np.save("heights/2.npy", heights[3])
    assert "1 altered: 2_y.png" in refused(f"{train} --out run")


def write_scans(mask_name="{kind}/{number}_mask.png", mode="L", count=6):
    """Each scan is bright exactly inside of its mask."""
    for number in range(count):
        marked, kind = np.roll(np.pad(np.ones((4, 4), bool), (2, 10)), number, 1), ("benign", "malignant")[number % 2]
        scan = np.asarray(noise_picture(number, (16, 16)).convert(mode)) // 4
        save(Image.fromarray((scan.T + np.uint8(190) * marked.T).T), f"scans/{kind}/{number}.png")
        save(Image.fromarray(marked.astype(np.uint8)), "scans/" + mask_name.format(kind=kind, number=number))


@pytest.mark.parametrize(
    ("mask_name", "flags"),
    [
        ("{kind}/{number}_mask.png", {}),
        ("masks/{kind}/{number}.bmp", {"crops": True, "image_size": 8}),
        ("../outlines/{kind}/o{number}.png", {"mask_data": "outlines"}),
    ],
)
def test_each_image_gets_its_own_mask_cut_and_mirrored_alike(mask_name, flags):
    write_scans(mask_name)
    dataset = read(data="scans", with_masks=True, flip=True, shift=1, strict=True, **flags)
    scans, masks = to_bytes(dataset.stream.batch_at(0, 1, range(40), 40, CPU).images).unbind(1)
    assert masks.any() and torch.equal(scans > 127, masks == 255)


def test_the_parts_of_a_mask_are_united_and_an_image_without_one_is_named():
    write_scans()
    save(Image.fromarray(part := np.pad(np.ones((2, 2), bool), (14, 0))), "scans/benign/0_mask_1.png")
    Path("scans/malignant/5_mask.png").unlink()
    said = []
    masks = examples_of(read(said.append, data="scans", with_masks=True)).images[:, 1].numpy() > 0
    assert len(masks) == 5 and "skipping: malignant/5.png has no mask" in said
    assert (masks[0] == (part | (pixels("scans/benign/0_mask.png") > 0))).all()


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_model_draws_images_with_hard_masks(mode, refused, features):
    write_scans(mode=mode)
    train = f"train {QUICK} --data scans --with-masks --class-conditional --steps 2 --num-samples 1"
    for out, stop in (("whole", 2), ("broken", 1), ("broken", 2)):
        succeed(f"{train} --stop-at-step {stop} --out {out}")
    assert_same_run("whole", "broken")
    succeed("sample whole --per-class 1 --no-copies --out drawn")
    for row in csv.DictReader(Path("drawn/metadata.csv").read_text().splitlines()):
        assert row["mask_file_name"] == row["file_name"].replace(".png", "_mask.gif")
        assert Image.open(f"drawn/{row['file_name']}").mode == mode
        assert np.unique(pixels(f"drawn/{row['mask_file_name']}")).tolist() == [0, 255]
    assert len(read(data="drawn", with_masks=True, strict=True).training) == len(ImageFolder("drawn")) == 2
    succeed(f"evaluate whole --count 4 {features}")
    assert "masks beside its images" in refused("export whole --format web --allow-copies --out page")
    Image.new("L", (16, 16)).save("scans/benign/2_mask.png")
    assert "1 altered: benign/2.png" in refused(f"{train} --out broken --steps 3")


def test_inpainting_trains_on_the_users_own_masks():
    write_scans()
    batch = read(data="scans", condition="mask", mask_data="scans", image_size=16, flip=True).stream.batch_at(
        0, 1, range(12), 12, CPU
    )
    assert batch.images.shape[1] == 1 and torch.equal(batch.condition.input_known == 0, batch.images > 0)


def test_restoration_damages_its_inputs_at_their_own_size():
    for number in range(4):
        save(noise_picture(number, (4, 4)).resize((32, 32)), f"data/{number}.png")
    batch = read(data="data", degrade=True).stream.batch_at(0, 1, range(64), 64, CPU)
    errors = (batch.condition.input_images - batch.images).square().mean((1, 2, 3)).sqrt() * 127.5
    assert errors.min() < 10 and 18 < errors.max() < 35  # of 255: from light damage to that of the strongest noise
