"""What a text-to-image run is shown: buckets, framing and captions."""

from collections import Counter
from pathlib import Path

import pytest

from tests.helpers import assert_same_run, checkpoint, column, names, noise_picture, pixels, succeed, trainer_for
from tests.pretrained.pipelines import THREE_SHAPES, write_three_shapes


@pytest.fixture
def job(bases):
    write_three_shapes("shapes")
    return {"from_": str(bases["sdxl"]), "data": "shapes", "out": "run", "batch_size": 2, "epochs": 1, "lora_rank": 1}


def batches_of_an_epoch(**job):
    trainer = trainer_for(**job)
    steps = trainer._run.feed.steps_after(0)
    return [next(steps)[0].batch for _ in range(trainer.total_steps)]


def test_an_epoch_has_every_image_in_its_bucket_with_its_true_size_and_crop(job):
    batches = batches_of_an_epoch(**job)
    assert Counter(batch.images.shape[2:] for batch in batches) == {(12, 20): 2, (16, 16): 1, (20, 12): 1}
    seen = [dict(zip(each.condition.captions, each.condition.framing.tolist(), strict=True)) for each in batches]
    assert sorted(caption for step in seen for caption in step) == sorted(THREE_SHAPES)
    framing = {caption: numbers for step in seen for caption, numbers in step.items()}
    assert framing["wide c"] == [24, 44, 0, 1, 12, 20]  # halved to 12x22, of which a column goes on each side
    assert framing["tall"] == [40, 24, 0, 0, 20, 12]


@pytest.mark.parametrize("chosen", [{"fit": "crop"}, {"buckets": False}, {"image_size": "16x8"}])
def test_buckets_give_way_to_one_size_that_the_user_chose(job, chosen):
    assert len({batch.images.shape for batch in batches_of_an_epoch(**job, **chosen)}) == 1


def test_buckets_with_class_images_and_validation_resume_to_the_bit_and_do_not_depend_on_the_split(job, captioned):
    flags = (
        f"train --from {job['from_']} --data shapes --val-data shapes --lora-rank 2 --lr 0.02 --batch-size 2 --steps 5 "
        f"--class-data {captioned} --class-prompt toy --buckets --flip --shuffle-tags --num-samples 0 --threads 1"
    )
    for out, more in (("whole", ""), ("run", "--stop-at-step 3"), ("run", ""), ("split", "--accumulate 2")):
        succeed(f"{flags} --out {out} {more}")
    assert_same_run("whole", "run")
    assert column("split", "loss") == pytest.approx(column("whole", "loss"), rel=1e-3)
    succeed("sample run --prompt tall --height 20 --width 12 --count 1 --steps 1 --out drawn")
    assert pixels(Path("drawn", *names("drawn"))).shape == (20, 12, 3)


def test_folders_repeat_only_on_request_and_captions_follow_the_habits(job, capsys, refused):
    for number, (name, caption) in enumerate([("3_my dog/a", ""), ("1_x/b", "one, two, three, four"), ("c", "")]):
        Path("habits", name).parent.mkdir(parents=True, exist_ok=True)
        noise_picture(number, (16, 16) if number else (8, 8)).save(f"habits/{name}.png")
        Path(f"habits/{name}.txt").write_text(caption)
    job |= {"data": "habits", "batch_size": 1, "trigger_word": "zyxzyxzyx", "num_samples": 0}
    assert trainer_for(**job).total_steps == 3
    warnings = capsys.readouterr().err
    assert "give --folder-repeats" in warnings and "1 of 3 captions are cut at the text encoder's 24 tokens" in warnings
    assert "1 image(s) are enlarged, 3_my dog/a.png by 2.00 times" in warnings

    job |= {"folder_repeats": True, "shuffle_tags": True, "keep_tags": 2, "epochs": 8}
    captions = Counter(batch.condition.captions[0] for batch in batches_of_an_epoch(**job))
    assert (captions.pop("zyxzyxzyx, my dog"), captions.pop("zyxzyxzyx"), captions.total()) == (24, 8, 8)
    assert "repeat" not in capsys.readouterr().err
    assert len(captions) > 1 and all(caption.startswith("zyxzyxzyx, one, ") for caption in captions)

    trainer_for(**job, stop_at_step=1).train()
    Path("habits/3_my dog").rename("habits/4_my dog")
    assert "the folders' repeats" in refused("train --out run")
    assert checkpoint("run/model-last.pt")["settings"]["preview_captions"][0].startswith("zyxzyxzyx")
