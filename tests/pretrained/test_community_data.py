"""Data as other trainers' users have it: marks in captions, several captions, masks, and kohya's projects."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import checkpoint, noise_picture, succeed, trainer_for


@pytest.fixture
def job(bases):
    return {"from_": str(bases["sd_1"]), "out": "run", "batch_size": 1, "steps": 1, "lora_rank": 1, "num_samples": 0}


def write(path, seed, caption=None, size=(16, 16)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    noise_picture(seed, size).save(path)
    if caption:
        Path(path).with_suffix(".txt").write_text(caption)


def batches(trainer, count):
    steps = trainer._run.feed.steps_after(0)
    return [next(steps)[0].batch for _ in range(count)]


def captions_seen(trainer, count):
    return Counter(caption for batch in batches(trainer, count) for caption in batch.condition.captions)


def test_one_of_a_files_captions_is_drawn_each_time_with_the_trigger_in_its_place(job, refused):
    write("photos/a.png", 0, "\ufeffa [trigger] here\r\n\r\nno word ||| of it\r\n")
    job |= {"data": "photos", "caption_lines": "random"}
    trainer = trainer_for(**job, trigger_word="zork")
    seen = captions_seen(trainer, 100)
    assert seen.keys() == {"a zork here", "zork, no word, of it"} and min(seen.values()) > 35
    assert trainer.model.spec.conditioning.text.preview_captions == ["a zork here"]
    assert "Give --trigger-word" in refused(f"train --from {job['from_']} --data photos")


def test_a_mask_weighs_the_loss_and_is_cropped_and_mirrored_with_its_image(job, capsys, refused):
    left = np.zeros((24, 44), np.uint8)
    left[:, :22] = 1
    Path("photos").mkdir()
    picture = Image.fromarray(255 * left).convert("RGB")  # so that each image shows where its mask should be
    picture.save("photos/wide.png")
    Image.fromarray(left).save("photos/wide-masklabel.png")
    tall = picture.transpose(Image.Transpose.TRANSPOSE)
    tall.putalpha(tall.convert("L"))
    tall.save("photos/tall.png")
    write("photos/whole.png", 0)
    job |= {"data": "photos", "trigger_word": "zork", "flip": True, "loss_mask": True, "background": "black"}
    trainer = trainer_for(**job, unmasked_weight=0.25)
    assert "1 image(s) have no mask, and count whole, such as whole.png" in capsys.readouterr().err

    seen = batches(trainer, 18)
    wide = [batch for batch in seen if batch.images.shape[2:] == (12, 20)]
    assert {float(batch.loss_weights[0, 0, 0, 0]) for batch in wide} == {0.25, 1}
    for batch in seen:
        expected = 1 if batch.images.shape[2:] == (16, 16) else 0.25 + 0.75 * (batch.images[:, :1] + 1) / 2
        assert (batch.loss_weights - expected).abs().mean() < 0.02

    def loss_under(weights):
        return trainer.model.train()(wide[0]._replace(loss_weights=weights))["loss"].item()

    weights = wide[0].loss_weights
    marked = (weights > 0.6).float()
    inside, outside = loss_under(marked), loss_under(1 - marked)
    assert inside + outside == pytest.approx(loss_under(None)) and min(inside, outside) > 0
    assert loss_under(weights) == pytest.approx(inside + 0.25 * outside, rel=0.02)

    trainer.train()
    Image.fromarray(1 - left).save("photos/wide-masklabel.png")
    assert "the masks of --loss-mask" in refused("train --out run --steps 2")
    command = f"train --from {job['from_']} --data photos --trigger-word zork --loss-mask --out other"
    Image.fromarray(left[:, :24]).save("photos/wide-masklabel.png")
    assert "does not have the shape of its image" in refused(command)
    for name in ("wide-masklabel", "tall"):
        Path(f"photos/{name}.png").unlink()
    assert "finds no transparency" in refused(command)


def test_a_kohya_project_gives_its_subject_its_repeats_and_its_class_images(job):
    write("project/img/3_zork, dog/a.png", 0)
    write("project/img/1_x/b.png", 1, "zork on grass")
    write("project/reg/1_dog/c.png", 2)
    write("project/reg/1_dog/d.png", 3, "a poodle")
    write("project/model/sample/old.png", 4)
    trainer = trainer_for(**job, data="project", trigger_word="zork")
    assert captions_seen(trainer, 4) == {"zork, dog": 3, "zork on grass": 1, "dog": 2, "a poodle": 2}
    trainer.train()
    succeed("train --out run --steps 2")
    shutil.move("project", "moved")
    succeed("train --out run --steps 3 --data moved")
    succeed("export run --out exported --no-pictures")
    assert not any(b"moved" in path.read_bytes() for path in Path("exported").iterdir())


DATASET = """\ufeff
[general]
shuffle_caption = true
caption_extension = ".txt"
color_aug = true

[[datasets]]
resolution = [16, 8]
keep_tokens = 1

  [[datasets.subsets]]
  image_dir = 'sets\\first [1]'
  class_tokens = "zork dog"
  num_repeats = 2

  [[datasets.subsets]]
  image_dir = "elsewhere/second"

  [[datasets.subsets]]
  image_dir = "kind"
  class_tokens = "dog"
  is_reg = true
"""


def test_a_dataset_toml_gives_its_folders_and_its_settings_and_names_what_is_not_read(job, capsys, refused):
    write("work/sets/first [1]/a.png", 0)
    write("work/sets/unlisted/b.png", 1, "never")
    write("work/elsewhere/second/c.png", 2, "a, b, c")
    write("work/kind/d.png", 3)
    Path("work/dataset.toml").write_text(DATASET, encoding="utf-8")
    trainer = trainer_for(**job, data="work/dataset.toml")
    assert "These keys of dataset.toml are not read: color_aug." in capsys.readouterr().err
    seen = captions_seen(trainer, 30)
    assert (seen.pop("zork dog"), seen.pop("dog"), seen.keys()) == (20, 30, {"a, b, c", "a, c, b"})
    trainer.train()
    assert checkpoint("run")["settings"]["image_size"] == [8, 16]
    Path("work/dataset.toml").write_text(DATASET.replace("= 2", "= 3"), encoding="utf-8")
    assert "the folders' repeats" in refused("train --out run --steps 2")

    for text, message in (
        (DATASET.replace("elsewhere", "nowhere"), "nowhere/second, which does not exist"),
        (DATASET.replace("[16, 8]", "'big'"), "Bad image_size in"),
        ("[datasets]\nresolution = 16", "with double brackets"),
        ("steps = 3", "goes to --config"),
    ):
        Path("work/dataset.toml").write_text(text, encoding="utf-8")
        assert message in refused(f"train --from {job['from_']} --data work/dataset.toml --out other")
