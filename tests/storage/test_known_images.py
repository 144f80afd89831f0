"""What a run makes of changes to its images, and to those that it holds out."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ddpm_trainer import Diffusion, Images, Trainer, TrainerError
from tests.api.networks import Small
from tests.helpers import assert_same_run, checkpoint, noise_picture, succeed, write_pictures

TRAIN = "train --recipe tiny --num-samples 0"


def tag(path):
    notes = PngInfo()
    notes.add_text("Rating", "5")
    with Image.open(path) as picture:
        picture.copy().save(path, pnginfo=notes)


def test_a_new_tag_does_not_end_a_run():
    write_pictures("data", 12)
    job = f"{TRAIN} --data data --steps 6 --held-out 0.3"
    succeed(f"{job} --out whole")
    succeed(f"{job} --out run --stop-at-step 3")
    for path in Path("data").glob("*/*.png"):
        tag(path)
    succeed(f"{job} --out run")
    assert_same_run("whole", "run")


def test_a_refusal_names_the_files_that_have_changed(refused):
    write_pictures("data", 8)
    succeed(f"{TRAIN} --data data --steps 4 --out run --stop-at-step 2")
    tag("data/even/0.png")
    Path("data/even/2.png").rename("data/even/renamed.png")
    noise_picture(20).save("data/odd/1.png")
    noise_picture(21).save("data/odd/new.png")
    Path("data/even/4.png").unlink()
    message = refused("train --out run")
    assert "(1 altered: odd/1.png; 1 added: odd/new.png; 1 removed: even/4.png)" in message and "--from" in message


def test_a_program_is_told_which_file_has_changed():
    def train(**settings):
        data = Images("data")
        Trainer(Diffusion(Small(), data), data, out="run", steps=4, num_samples=0, **settings).train()

    write_pictures("data", 8)
    train(stop_at_step=1)
    tag("data/even/0.png")
    train(stop_at_step=2)
    noise_picture(20).save("data/odd/1.png")
    with pytest.raises(TrainerError, match=r"1 altered: odd/1\.png"):
        train()


def test_other_held_out_images_start_a_fresh_ranking(capsys):
    write_pictures("data/train", 8)
    Path("data/test").mkdir()
    Image.new("RGB", (8, 8), "grey").save("data/test/easy.png")
    job = f"{TRAIN} --data data --steps 30 --save-every 10 --lr-schedule constant --out run"
    succeed(f"{job} --stop-at-step 10")
    first = checkpoint("run")["run"]["best"]["val/loss"]
    write_pictures("data/test", 11, first=50)
    succeed(f"{job} --stop-at-step 20")
    succeed(job)
    said = capsys.readouterr().err
    assert said.count("held-out images have changed") == 1 and "turned up" not in said
    best = checkpoint("run")["run"]["best"]["val/loss"]
    assert best[0] > first[0] and best[1] > 1


def test_scores_stay_with_the_weights_that_earned_them(tiny, features, capsys):
    tiny("--out run --steps 4 --save-every 2")
    succeed(f"evaluate run --count 4 --sample-steps 1 {features}")
    shutil.copytree("run/evaluation", "abandoned")
    tiny("--out run --steps 4 --save-every 2 --resume 1 --lr 0.001")
    assert not Path("run/evaluation/scores.json").exists() and Path("run/set-aside/1/scores.json").exists()

    scores = json.loads(Path("abandoned/scores.json").read_text())
    of_release_2 = {key: value for key, value in scores.items() if key != "weights_id"}
    for number, stale in enumerate((scores, of_release_2)):
        Path("run/evaluation/scores.json").write_text(json.dumps(stale))
        succeed(f"export run --out exported-{number} --sample-steps 1")
        assert "Frechet" not in Path(f"exported-{number}/README.md").read_text()
        capsys.readouterr()
        succeed("info run --json")
        assert json.loads(capsys.readouterr().out)["scores"] is None


def test_a_run_that_ends_blown_up_is_sampled_from_before_that(tiny, capsys):
    tiny("--out run --steps 40 --save-every 30")
    tiny("--out run --resume 1 --lr 0.3 --lr-schedule constant")
    assert "unusually high" in capsys.readouterr().err
    succeed("export run --out exported --sample-steps 1")
    assert "Using model-1.pt" in capsys.readouterr().err and "step 30" in Path("exported/README.md").read_text()


def test_pairs_are_scored_after_their_project_has_moved(features):
    write_pictures("project/photos", 8)
    write_pictures("project/sketches", 8)
    job = f"{TRAIN} --steps 1 --sample-steps 1 --out run"
    succeed(f"{job} --data project/photos --condition-data project/sketches")
    Path("project").rename("moved")
    succeed(f"{job} --data moved/photos --condition-data moved/sketches")
    succeed(f"evaluate run --count 4 {features}")
    assert json.loads(Path("run/evaluation/scores.json").read_text())["psnr"] > 0
