"""Image-to-image models, from training to outputs of any size."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from ddpm_trainer import TrainerError, load
from tests.helpers import assert_same_run, names, noise_picture, pixels, succeed

COLOURS = np.array([[20, 20, 20], [230, 30, 30], [40, 70, 240], [30, 200, 60]], np.uint8)
"""No linear map takes the grey levels to these."""

QUICK = "--recipe tiny --image-size 8 --sample-steps 2"


def made_up_pair(seed, size=(8, 8)):
    """Squares whose grey level names their colour."""
    kinds = np.random.default_rng(seed).integers(0, 4, (size[0] // 2 + 2, size[1] // 2 + 2))
    kinds = kinds.repeat(2, 0).repeat(2, 1)[seed % 2 :, seed // 2 % 2 :][: size[0], : size[1]]
    return Image.fromarray((80 * kinds).astype(np.uint8)), Image.fromarray(COLOURS[kinds])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with a run that has learnt those pairs, and a barely trained one for each derived input."""
    root = tmp_path_factory.mktemp("image-to-image")
    for name in ("greys", "colours", "photos"):
        (root / name).mkdir()
    for number in range(60):
        for name, picture in zip(("greys", "colours"), made_up_pair(number), strict=True):
            picture.save(root / name / f"{number}.png")
        noise_picture(number, (12, 14)).save(root / "photos" / f"{number}.png")
    pairs = (
        f"--data {root}/colours --condition-data {root}/greys --image-size 8 --widths 32,32 --depth 0 --flip --lr 0.015"
    )
    succeed(f"train {pairs} --steps 250 --save-every 250 --batch-size 16 --num-samples 4 --out {root}/pairs")
    for condition in ("downscale:4", "grayscale", "mask"):
        out = root / condition.partition(":")[0]
        succeed(f"train {QUICK} --data {root}/photos --condition {condition} --steps 3 --num-samples 3 --out {out}")
    return root


@pytest.mark.parametrize("size", [(8, 8), (37, 21), (5, 3)])
def test_a_model_learns_what_its_input_says_and_follows_new_inputs_of_any_size(trained, size):
    grey, colours = made_up_pair(1000, size)
    grey.save("new.png")
    succeed(f"sample {trained}/pairs --input new.png --out out")
    assert np.abs(pixels("out/new.png") - colours).mean() < 10
    assert (
        load(trained / "pairs").sample(input=grey)[0].permute(1, 2, 0) * 255 == torch.tensor(pixels("out/new.png"))
    ).all()


def test_the_grid_has_held_out_inputs_outputs_and_truths(trained):
    grid = pixels(trained / "pairs/sample-1.png")
    assert grid.shape == (12, 92, 3)
    grey, output, truth = (grid[2:10, left : left + 8] for left in (2, 12, 22))
    assert (truth == COLOURS[grey[..., 0] // 80]).all()
    assert 0 < np.abs(output - truth).mean() < 10


def test_blocks_make_no_difference_to_the_picture(trained, monkeypatch):
    model, small = load(trained / "downscale"), noise_picture(0, (20, 17))
    whole = model.sample(input=small)
    monkeypatch.setattr("ddpm_trainer.models.image_to_image.BLOCK_SIDE", 24)
    assert whole.shape == (1, 3, 80, 68)
    assert (model.sample(input=small) - whole).abs().max() <= 1.01 / 255


def test_a_folder_keeps_its_names_and_a_damaged_file_is_named(trained, capsys):
    Path("in/deep").mkdir(parents=True)
    noise_picture(0, (38, 50)).save("in/deep/a.b.jpg")
    noise_picture(1, (1, 1)).save("in/c.png")
    Path("in/bad.png").write_text("no picture")
    Path("in/notes.txt").write_text("nor is this")
    succeed(f"sample {trained}/downscale --input in --out out --count 2 --guidance 2 --steps 1")
    assert "bad.png is damaged" in capsys.readouterr().err
    assert names("out", "**/*.png") == ["a.b-1.png", "a.b-2.png", "c-1.png", "c-2.png"]
    assert pixels("out/deep/a.b-1.png").shape == (152, 200, 3)


def test_outputs_differ_by_seed_number_and_guidance(trained):
    model, grey = load(trained / "grayscale"), noise_picture(0, (9, 9))
    first, second = model.sample(2, input=grey)
    others = [second, model.sample(input=grey, seed=1)[0], model.sample(input=grey, guidance=3)[0]]
    assert torch.equal(first, model.sample(input=grey)[0])
    assert not any(torch.equal(first, other) for other in others)


def test_deep_and_rotated_inputs_are_read_as_plain_ones(trained):
    grey, _ = made_up_pair(5, (10, 14))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Path("in").mkdir()
    grey.save("in/plain.png")
    grey.transpose(Image.Transpose.ROTATE_90).save("in/turned.png", exif=exif)
    Image.fromarray(257 * np.asarray(grey).astype(np.uint16)).save("in/deep.png")
    succeed(f"sample {trained}/pairs --input in --out out")
    assert (pixels("out/plain.png") == pixels("out/turned.png")).all()
    assert (pixels("out/plain.png") == pixels("out/deep.png")).all()


def test_an_input_is_scaled_by_the_range_of_the_training_set_and_to_its_size(trained, capsys):
    for name in ("scans", "photos"):
        Path(name).mkdir()
    for number in range(2):
        Image.fromarray(np.full((16, 16), 1000 + 1000 * number, np.uint16)).save(f"scans/{number}.png")
        Image.new("L", (16, 16), 255 * number).save(f"photos/{number}.png")
    succeed(f"train {QUICK} --data photos --condition-data scans --steps 1 --num-samples 0 --out run")
    Image.fromarray(np.full((30, 40), 1500, np.uint16)).save("between.png")
    succeed("sample run --input between.png --out out")
    assert "such as by 0.5" in capsys.readouterr().out
    assert pixels("out/between.png").shape == (30, 40)
    assert np.abs(pixels("out/between.png") - 128).max() < 4  # by the regression alone


@pytest.mark.parametrize("scale", [1, 0.5])
def test_inpainting_keeps_known_pixels_exactly_and_never_sees_the_others(trained, scale):
    photo = np.array(noise_picture(0, (21, 30)))
    hole = np.zeros((21, 30), bool)
    hole[4:13, 9:20] = True
    Image.fromarray(photo).save("photo.png")
    Image.fromarray(hole).save("mask.png")
    clear = np.dstack([np.where(hole[..., None], 7, photo), 255 * ~hole]).astype(np.uint8)
    Image.fromarray(clear).save("clear.png")
    succeed(f"sample {trained}/mask --input photo.png --mask mask.png --out out --input-scale {scale}")
    succeed(f"sample {trained}/mask --input clear.png --out out --input-scale {scale}")
    painted = pixels("out/photo.png")
    assert (painted[~hole] == photo[~hole]).all()
    assert np.abs(painted[hole] - photo[hole]).mean() > 20
    assert (painted == pixels("out/clear.png")).all()


def test_an_output_at_its_drawn_size_also_keeps_what_the_input_has_settled(trained):
    photo = noise_picture(0, (20, 32))
    photo.save("photo.png")
    photo.convert("L").save("grey.png")
    Image.fromarray(np.tile(np.arange(32) >= 24, (20, 1))).save("mask.png")
    flags = "--out out --input-scale 0.5 --drawn-size"
    succeed(f"sample {trained}/mask --input photo.png --mask mask.png {flags}")
    succeed(f"sample {trained}/grayscale --input grey.png {flags}")

    is_painted = (pixels("out/photo.png") != np.array(photo.resize((16, 10)))).any(axis=2)
    assert (is_painted == (np.arange(16) >= 12)).all()
    brightness = np.array(Image.open("out/grey.png").convert("L"), int)
    assert np.abs(brightness - photo.convert("L").resize((16, 10))).max() <= 1


def test_at_its_drawn_size_an_output_shows_nothing_of_what_lies_under_a_transparent_hole(trained):
    for name, beneath in (("black", 0), ("white", 255)):
        picture = np.array(noise_picture(0, (20, 32)).convert("RGBA"))
        picture[6:12, 8:14] = beneath, beneath, beneath, 0
        Image.fromarray(picture).save(f"{name}.png")
        succeed(f"sample {trained}/mask --input {name}.png --out out --input-scale 0.5 --drawn-size")
    assert (pixels("out/black.png") == pixels("out/white.png")).all()


def test_an_earlier_output_is_replaced_only_when_that_is_asked_for(trained, refused):
    Path("in").mkdir()
    noise_picture(0).save("in/b.png")
    command = f"sample {trained}/grayscale --input in --out out"
    succeed(command)
    first = pixels("out/b.png")
    noise_picture(1).save("in/a.png")
    assert "--overwrite" in refused(f"{command} --seed 1")
    assert names("out") == ["b.png"] and (pixels("out/b.png") == first).all()
    succeed(f"{command} --seed 1 --overwrite")
    assert (pixels("out/b.png") != first).any()


def test_a_soft_edge_fades_from_the_pictures_own_colour(trained):
    black = np.zeros((8, 8, 4), np.uint8)
    black[..., 3] = 255
    black[2:5, 2:5, 3] = 128
    model = load(trained / "mask")
    soft = model.sample(input=Image.fromarray(black))
    hard = model.sample(input=torch.zeros(3, 8, 8), mask=Image.fromarray(black[..., 3] < 255))
    torch.testing.assert_close(soft, hard / 2, atol=1.5 / 255, rtol=0)


def test_an_input_is_shrunk_only_if_it_is_over_the_largest_side(capsys):
    Path("photos").mkdir()
    noise_picture(0, (16, 16)).save("photos/small.png")
    noise_picture(1, (64, 64)).save("photos/large.png")
    succeed(f"train {QUICK} --data photos --condition grayscale --largest-side 16 --steps 1 --num-samples 0 --out run")
    for flags, side in (("", 64), ("--drawn-size", 16)):  # the second overwrites our own outputs
        succeed(f"sample run --input photos --out out --overwrite {flags}")
        assert "saw 1 input(s) resized as in training, such as by 0.25" in capsys.readouterr().out
        assert (len(pixels("out/small.png")), len(pixels("out/large.png"))) == (16, side)


def test_a_side_by_side_file_as_an_input_gets_a_warning_and_a_flag_for_its_half(capsys):
    Path("both").mkdir()
    noise_picture(0, (8, 16)).save("both/a.png")
    noise_picture(0, (8, 16)).crop((8, 0, 16, 8)).save("a.png")
    succeed(f"train {QUICK} --data both --condition right --steps 1 --num-samples 0 --out run")
    succeed("sample run --input both --out whole")
    assert "--input-half right" in capsys.readouterr().err
    succeed("sample run --input both --input-half right --out half")
    succeed("sample run --input a.png --out alone")
    assert (pixels("half/a.png") == pixels("alone/a.png")).all()


def test_colouring_keeps_the_brightness(trained):
    grey = noise_picture(0, (19, 11)).convert("L")
    coloured = (255 * load(trained / "grayscale").sample(input=grey)[0]).round().byte().permute(1, 2, 0).numpy()
    assert np.abs(np.asarray(Image.fromarray(coloured).convert("L"), int) - grey).max() <= 1
    assert np.ptp(coloured, axis=2).mean() > 10


@pytest.mark.parametrize(
    ("run", "flags", "cause"),
    [
        ("pairs", "--out out", "Give --input"),
        ("pairs", "--input nowhere --out out", "does not exist"),
        ("pairs", "--input in/a.png --out in --overwrite", "in/a.png is an input"),
        ("pairs", "--input in --out twins", "twins/a.png exists already"),
        ("pairs", "--input in --out in/out", "inside --input"),
        ("pairs", "--input twins --out out", "differ only in their suffix"),
        ("pairs", "--input in --out out --gif", "--gif cannot go with --input"),
        ("pairs", "--input in --mask in/a.png --out out", "--condition mask"),
        ("mask", "--input in --out out", "no transparent part"),
        ("mask", "--input in --mask twins/a.png --out out", "looks like a photograph"),
        ("mask", "--input in --mask in --out out", "none of its files is named like"),
        ("mask", "--input in --mask wide.png --out out", "not the shape of its input"),
    ],
)
def test_a_request_that_cannot_work_is_refused_before_anything_is_written(trained, refused, run, flags, cause):
    for name in ("in/a.png", "twins/a.png", "twins/a.jpg"):
        Path(name).parent.mkdir(exist_ok=True)
        noise_picture(0).save(name)
    Image.fromarray(np.eye(8, 20, dtype=bool)).save("wide.png")
    assert cause in refused(f"sample {trained / run} {flags}")
    assert not Path("out").exists()


def test_a_model_without_inputs_refuses_one_and_cannot_be_tuned_to_take_them(tiny, refused, pictures):
    tiny("--out run --steps 1")
    assert "takes no --input" in refused(f"sample run --input {pictures} --out out")
    with pytest.raises(TrainerError, match="takes no --input"):
        load("run").sample(input=torch.zeros(3, 8, 8))
    assert "no input images" in refused(f"train --from run --data {pictures} --condition mask --out tuned")


@pytest.mark.parametrize(
    "flags",
    [
        "--condition downscale:2 --degrade --image-size 4 --class-conditional --objective edm",
        "--condition mask --network ddpm-unet --widths 8 --objective ddpm --prediction noise --mixed-precision bf16",
        "--degrade",
        "--condition left --shift 1 --mixture-clusters 2",
    ],
)
def test_inputs_resume_to_the_bit_beside_the_other_parts(tiny, flags):
    for out, stop in (("whole", 4), ("broken", 2), ("broken", 4)):
        tiny(f"--out {out} --steps 4 --stop-at-step {stop} --num-samples 2 --sample-steps 2 --flip {flags}")
    assert_same_run("whole", "broken")
    assert (pixels("whole/sample-1.png") == pixels("broken/sample-1.png")).all()


def test_an_export_and_a_fine_tune_take_inputs_too(trained):
    grey, colours = made_up_pair(7)
    succeed(f"export {trained}/pairs --out export")
    assert torch.equal(load("export").sample(input=grey), load(trained / "pairs").sample(input=grey))
    assert str(trained).encode() not in b"".join(path.read_bytes() for path in Path("export").iterdir())

    succeed(f"train --from export --data {trained}/colours --condition-data {trained}/greys --steps 1 --out tuned")
    assert np.abs(255 * load("tuned").sample(input=grey)[0].permute(1, 2, 0).numpy() - colours).mean() < 15


def test_evaluate_scores_each_output_against_its_own_truth_beside_the_baseline(trained, features):
    shutil.copytree(trained / "pairs", "run")
    succeed(f"evaluate run {features}")
    scores = json.loads(Path("run/evaluation/scores.json").read_text())
    assert scores["reference"] == "held-out images"
    assert scores["psnr"] > scores["baseline_psnr"] + 15
    assert scores["ssim"] > 0.95 > scores["baseline_ssim"]
    assert scores["distance"] < scores["baseline_distance"] / 3


def square(size=(16, 16), value=255):
    pixels = np.zeros(size, np.uint8)
    pixels[4:9, 6:11] = value
    return pixels


def test_masks_beside_their_inputs_are_no_inputs(trained, capsys):
    Path("jobs").mkdir()
    for number in (1, 2):
        noise_picture(number, (16, 16)).save(f"jobs/image{number}.png")
        Image.fromarray(np.roll(square(), number, 0)).save(f"jobs/image{number}_mask001.png")
    succeed(f"sample {trained}/mask --input jobs --mask jobs --out out")
    assert "* with *_mask001" in capsys.readouterr().out
    assert names("out") == ["image1.png", "image2.png"]
    for number in (1, 2):
        is_painted = (pixels(f"out/image{number}.png") != pixels(f"jobs/image{number}.png")).any(axis=2)
        assert (is_painted == np.roll(square() > 0, number, 0)).all()


def test_an_ordinary_model_reads_a_mask_of_zeros_and_ones_too(tiny):
    tiny("--out run --steps 1")
    noise_picture(0).save("photo.png")
    Image.fromarray(square((8, 8), 1)).save("hole.png")
    succeed("sample run --image photo.png --mask hole.png --count 1 --steps 2 --out out")
    assert ((pixels("out/sample-000000.png") != pixels("photo.png")).any(axis=2) == square((8, 8), 1)).all()


def test_an_erased_copy_is_a_mask_and_transparency_outside_of_it_is_kept(trained):
    photo = np.array(noise_picture(0, (16, 16)).convert("RGBA"))
    Image.fromarray(np.dstack([photo[..., :3], 255 - square()])).save("erased.png")
    photo[12:, :, 3] = 100
    Image.fromarray(photo).save("photo.png")
    succeed(f"sample {trained}/mask --input photo.png --mask erased.png --out out")
    assert ((pixels("out/photo.png") != photo).any(axis=2) == (square() > 0)).all()


@pytest.mark.parametrize(("side", "is_warned"), [(4, False), (17, True)])
def test_a_hole_that_is_larger_than_a_tile_gets_a_warning(trained, capsys, side, is_warned):
    noise_picture(0, (24, 24)).save("photo.png")
    Image.fromarray(np.pad(np.ones((side, side), bool), (2, 22 - side))).save("mask.png")
    succeed(f"sample {trained}/mask --input photo.png --mask mask.png --out out --steps 1")
    assert ("Lower --input-scale" in capsys.readouterr().err) == is_warned


def test_an_upscaler_keeps_transparency_and_draws_no_fringe_of_the_background(trained):
    navy = np.zeros((16, 16, 3), np.uint8) + np.uint8([0, 0, 90])
    model = load(trained / "downscale")
    (cut_out,) = model.sample(input=Image.fromarray(np.dstack([navy * (square()[..., None] > 0), square()])))
    assert np.abs(255 * cut_out[3].numpy() - Image.fromarray(square()).resize((64, 64))).max() < 0.01
    assert torch.equal(cut_out[:3], model.sample(input=Image.fromarray(navy))[0])


@pytest.mark.parametrize("flags", ["", "--crops"])
def test_a_model_of_small_and_large_pairs_enlarges(flags):
    for name, side in (("small", 4), ("large", 16)):
        Path(name).mkdir()
        for number in range(2):
            noise_picture(number, (16, 16)).resize((side, side)).save(f"{name}/{number}{'x4' * (side == 4)}.png")
    succeed(f"train {QUICK} --data large --condition-data small --steps 1 --num-samples 0 --out run {flags}")
    noise_picture(0, (5, 6)).save("new.png")
    succeed("sample run --input new.png --out out")
    assert pixels("out/new.png").shape == (20, 24, 3)
