"""A folder of samples is scored in the form of the real images: their bands, range, canvas and scale."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.evaluation.test_classes import scores
from tests.helpers import succeed
from tests.jobs.test_scientific_images import FORMS, write_set
from tests.jobs.test_sprites import sprite
from tests.scenes import scene

TRAIN = "train --recipe tiny --data data --steps 1 --num-samples 0 --sample-steps 2 --out run"


@pytest.mark.parametrize("form", ["2 bands of floats", "CT in a TIFF", "12 bits in an RGB PNG", "4 bands in a TIFF"])
def test_samples_of_any_form_score_as_their_run_does(form, features):
    write_set(form)
    for number, path in enumerate(sorted(Path("data").iterdir())):
        Path(f"data/{'ab'[number % 2]}").mkdir(exist_ok=True)
        path.rename(f"data/{'ab'[number % 2]}/{path.name}")
    succeed(f"{TRAIN} --class-conditional")
    succeed("sample run --per-class 3 --out drawn")
    succeed(f"evaluate run --count 6 {features} --out of-run")
    for reference in ("run", "data"):
        succeed(f"evaluate drawn --reference {reference} {features} --out against-{reference}")
        found = scores(f"against-{reference}")
        assert found["samples"] == 6 and list(found["by_class"]) == ["a", "b"]
        assert found["frechet"] == pytest.approx(scores("of-run")["frechet"], rel=0.05)


def test_dull_samples_are_not_stretched_to_the_real_range(features):
    _, write, *_ = FORMS["CT"]
    images = write_set("CT")
    succeed(TRAIN)
    for folder, kept in (("same", images), ("dull", images // 4)):
        Path(folder).mkdir()
        for number, image in enumerate(kept):
            write(f"{folder}/{number}.npy", image)
    for reference in ("run", "data"):
        for folder in ("same", "dull"):
            succeed(f"evaluate {folder} --reference {reference} {features} --out {folder}-{reference}")
        assert scores(f"dull-{reference}")["frechet"] > 0.1 > 100 * abs(scores(f"same-{reference}")["frechet"])


def test_copied_sprites_are_found_on_their_canvas(features):
    for folder in ("data", "drawn"):
        Path(folder).mkdir()
    for seed in range(6):
        picture = Image.fromarray(sprite(seed, (12, 16) if seed % 2 else (8, 10)))
        picture.save(f"data/{seed}.png")
        canvas = Image.new("RGBA", (16, 12))
        canvas.paste(picture, ((16 - picture.width) // 2, (12 - picture.height) // 2))
        canvas.save(f"drawn/{seed}.png")
    succeed(TRAIN)
    for source, reference in (("data", "run"), ("drawn", "data")):
        succeed(f"evaluate {source} --reference {reference} {features} --out {source}-scores")
        assert scores(f"{source}-scores")["copies"] == 1 and scores(f"{source}-scores")["nearest"] < 0.001


def test_a_large_sample_is_compared_tile_by_tile(features):
    Path("data").mkdir()
    Image.fromarray(np.hstack([scene(seed, (32, 32)) for seed in range(2)])).save("data/only.png")
    succeed(f"{TRAIN} --crops --image-size 16")
    shutil.copytree("data", "drawn")
    succeed(f"evaluate drawn --reference run --count 20 {features} --out out")
    assert (scores("out")["samples"], scores("out")["copies"]) == (20, 1)
