"""--restore-colour, on flat pictures of Gaussian colours, whose exact denoiser the mixture is by itself."""

import numpy as np
import pytest
from PIL import Image

from tests.helpers import checkpoint, noise_picture, pixels, succeed

SPREAD = 12  # of each channel, in 0..255


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("flat"), np.random.default_rng(0)
    images = 128 + SPREAD * random.normal(size=(300, 1, 1, 3)) + random.normal(size=(300, 8, 8, 3))
    np.save(folder / "images.npy", images.round().astype(np.uint8))
    model = "--mixture-clusters 2 --mixture-first --mixture-steps 15 --sampler ddim --eta 1 --sample-steps 2"
    untrained = "--steps 1 --lr 1e-12 --num-samples 0 --restore-colour"
    succeed(f"train --recipe tiny --data {folder}/images.npy {model} {untrained} --out {folder}/run")
    return folder / "run"


def test_it_brings_the_variety_of_hue_nearer_to_the_datas_and_leaves_the_brightness(run, tmp_path):
    def colours(flag):
        succeed(f"sample {run} --count 128 --{flag} --out {flag}")
        return np.stack([pixels(path).mean((0, 1)) for path in sorted((tmp_path / flag).glob("*.png"))])

    pale, restored = colours("no-restore-colour"), colours("restore-colour")
    of_data = SPREAD * (2 / 3) ** 0.5
    of_pale, of_restored = ((each - each.mean(1, keepdims=True)).std() / of_data for each in (pale, restored))
    assert of_pale + 0.05 < of_restored < 1.1
    assert np.abs(restored.mean(1) - pale.mean(1)).max() < 1


def test_it_is_refused_with_a_sampler_whose_loss_it_does_not_know(run, refused):
    assert "needs --sampler ddim" in refused(f"sample {run} --sampler heun --restore-colour --out drawn")


def test_inpainting_keeps_it_and_a_fine_tune_only_if_its_mixture_is_fitted_again(run):
    noise_picture(0).save("picture.png")
    Image.fromarray(np.tri(8, dtype=bool)).save("mask.png")
    succeed(f"sample {run} --image picture.png --mask mask.png --restore-colour --count 1 --out painted")
    tune = f"train --from {run} --steps 1 --batch-size 2 --num-samples 0"
    succeed(f"{tune} --out same")
    succeed(f"{tune} --out grown --image-size 16")
    assert [checkpoint(out)["settings"]["restore_colour"] for out in ("same", "grown")] == [False, True]
