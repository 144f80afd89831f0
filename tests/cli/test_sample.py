from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ddpm_trainer import load
from tests.helpers import ROOT, checkpoint, names, pixels, succeed

COLOURS = {"blue": (30, 60, 220), "red": (210, 40, 20)}


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """A run that has learnt two classes of one flat colour each."""
    folder = tmp_path_factory.mktemp("colours")
    for name, colour in COLOURS.items():
        (folder / "data" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(folder / "data" / name / "0.png")
    flags = "--recipe tiny --class-conditional --condition-dropout 0.3 --steps 500 --optimizer muon --num-samples 6"
    succeed(f"train {flags} --data {folder / 'data'} --out {folder / 'run'}")
    return folder / "run"


def drawn(folder):
    return np.stack([pixels(path) for path in sorted(Path(folder).glob("sample-*.png"))])


@pytest.mark.parametrize("model", ["", "--objective edm", "--objective ddpm --network ddpm-unet --widths 16,16"])
def test_one_overfitted_picture_comes_back(model):
    Path("data").mkdir()
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (2, 2, 3), np.uint8)).resize((8, 8))
    picture.save("data/only.png")
    succeed(f"train --recipe tiny --data data --steps 250 --optimizer muon --num-samples 0 {model}")
    succeed("sample results/data/model-3.pt --count 4 --out drawn")
    assert np.abs(drawn("drawn") - np.array(picture)).mean() < 8


def test_image_i_depends_on_the_seed_and_i_alone(colours):
    for out, flags in {"few": "--count 3", "many": "--count 20", "other": "--count 3 --seed 1"}.items():
        succeed(f"sample {colours} --out {out} --sampler dpmpp-2m-sde --steps 3 {flags}")
    assert len(names("many", "*.png")) == 20 and np.array_equal(drawn("few"), drawn("many")[:3])
    assert not np.array_equal(drawn("few"), drawn("other"))
    images = load(colours).sample(3, sampler="dpmpp-2m-sde", steps=3)
    assert np.array_equal((255 * images).round().permute(0, 2, 3, 1), drawn("few"))


def test_the_class_that_is_asked_for_is_drawn_and_grids_have_a_row_each(colours):
    for name, colour in COLOURS.items():
        succeed(f"sample {colours} --out {name} --class {name} --count 4 --guidance 1.5 --guidance-interval 0.5,1")
        assert np.abs(drawn(name) - colour).mean() < 15
    succeed(f"sample {colours} --out both --count 6 --grid --gif --steps 5")
    for grid in (pixels("both/grid.png"), pixels(colours / "sample-5.png")):
        assert np.abs(grid[5::10, 5:30:10] - np.array(list(COLOURS.values()))[:, None]).mean() < 15
    with Image.open("both/denoising.gif") as gif:
        assert gif.n_frames == 5


def test_inpainting_keeps_what_the_mask_keeps(colours):
    Image.new("RGB", (16, 16), (200, 50, 30)).save("photo.png")
    Image.fromarray(np.repeat([[0, 255]], 4, 1).repeat(8, 0).astype(np.uint8)).save("mask.png")
    succeed(f"sample {colours} --out out --image photo.png --mask mask.png --class red --count 2 --steps 20")
    assert (drawn("out")[:, :, :4] == (200, 50, 30)).all()
    assert 0 < np.abs(drawn("out")[:, :, 4:] - (200, 50, 30)).mean() < 20


def test_strength_sets_how_far_an_image_moves(colours):
    Image.new("RGB", (8, 8), COLOURS["red"]).save("photo.png")
    distances = []
    for strength in (0.05, 1):
        succeed(
            f"sample {colours} --out out --image photo.png --strength {strength} --class blue --count 2 --overwrite"
        )
        distances.append(np.abs(drawn("out") - COLOURS["red"]).mean())
    assert distances[0] < 30 and distances[1] > 100


def test_an_interpolation_ends_at_the_two_seeds(tiny):
    tiny("--out run --steps 3")
    succeed("sample run --out path --count 5 --seed 1 --interpolate-to 2")
    for seed, end in ((1, 0), (2, -1)):
        succeed(f"sample run --out end --count 1 --seed {seed} --overwrite")
        assert np.abs(drawn("end")[0] - drawn("path")[end]).max() <= 1
    assert np.abs(drawn("path")[1] - drawn("path")[0]).mean() < np.abs(drawn("path")[4] - drawn("path")[0]).mean() / 2


@pytest.mark.parametrize(("weights", "part", "prefix"), [("ema", "ema", "ema_model."), ("live", "model", "")])
def test_the_weights_that_are_asked_for_are_sampled(tiny, weights, part, prefix):
    tiny("--out run --steps 9 --ema-power 0")
    model = load("run", ema=weights == "ema")
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor, checkpoint("run")[part][prefix + name])
    succeed(f"sample run --weights {weights} --count 1 --out drawn")
    assert np.array_equal((255 * model.sample()).round().permute(0, 2, 3, 1), drawn("drawn"))
    assert (model.sample() - load("run", ema=weights != "ema").sample()).abs().max() > 2 / 255


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--class bleu", "Did you mean blue?"),
        ("--prompt sky", "does not read prompts"),
        ("--negative-prompt sky", "does not read prompts"),
        ("--mask m.png", "needs --image"),
        ("--image gone.png", "gone.png cannot be opened"),
        ("--eta 0.5", "needs --sampler ddim"),
        ("--count 0", "greater than 0"),
    ],
)
def test_mistakes(colours, refused, flags, message):
    assert message in refused(f"sample {colours} --out out {flags}")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [("{0}/odd/1.png", "not a checkpoint"), ("{0}", "no checkpoint in"), ("results/typo", "no run folder")],
)
def test_a_wrong_file_gets_one_line(refused, pictures, source, message):
    assert message in refused(f"sample {source.format(pictures)} --out out")


def test_another_width_is_for_diffusers_models_at_sides_that_they_can_halve(refused):
    fixtures = ROOT / "tests/fixtures/release-1"
    command = f"sample {fixtures}/bases/unconditional --count 1 --steps 1 --out drawn"
    succeed(f"{command} --width 12")
    assert pixels("drawn/sample-000000.png").shape[:2] == (8, 12)
    assert "multiples of 2" in refused(f"{command} --height 9")
    assert "trained with --crops" in refused(f"sample {fixtures}/export --width 16 --out drawn")
