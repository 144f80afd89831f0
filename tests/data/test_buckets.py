from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ddpm_trainer.config.conditioning import TextOptions
from ddpm_trainer.data.buckets import batch_of_step, epoch_length
from ddpm_trainer.data.captioned import check_repeats, repeat_folder_of
from ddpm_trainer.data.captions import Caption, choices_of
from ddpm_trainer.data.images.bucket_sizes import bucket_sizes, nearest_bucket
from ddpm_trainer.errors import TrainerError
from tests.helpers import noise_picture, pixels, succeed


def test_common_photographs_get_the_buckets_that_sdxl_was_trained_on():
    buckets = bucket_sizes((1024, 1024))
    shapes = [(3000, 3000), (3000, 4000), (4000, 6000), (1920, 1080), (100, 10_000)]
    expected = [(1024, 1024), (896, 1152), (832, 1216), (1344, 768), (512, 2048)]
    assert [nearest_bucket(shape, buckets) for shape in shapes] == expected


@given(st.integers(1, 64), st.integers(1, 64), st.sampled_from([1, 4, 32, 64]))
def test_no_bucket_is_larger_than_the_image_size_or_breaks_the_models_multiple(high, wide, multiple):
    size = (high * multiple, wide * multiple)
    buckets = bucket_sizes(size, multiple)
    assert nearest_bucket(size, buckets) == size
    assert all(h * w <= size[0] * size[1] and h % multiple == w % multiple == 0 for h, w in buckets)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=4).map(tuple), st.integers(1, 8), st.integers(0, 3))
def test_each_example_is_in_exactly_one_step_of_an_epoch(counts, batch_size, epoch):
    length, seen = epoch_length(counts, batch_size), Counter()
    for step in range(epoch * length + 1, (epoch + 1) * length + 1):
        bucket, places = batch_of_step(0, counts, batch_size, step)
        assert len(places) == batch_size
        seen.update({(bucket, place) for place in places})
    assert seen == Counter((bucket, place) for bucket, count in enumerate(counts) for place in range(count))


def test_the_order_of_buckets_changes_with_the_epoch_and_the_seed():
    def order(seed, epoch):
        return tuple(batch_of_step(seed, (20, 20), 2, 20 * epoch + turn)[0] for turn in range(1, 21))

    assert len({order(0, 0), order(0, 1), order(1, 0)}) == 3


def test_check_data_shows_the_buckets_and_dumps_each_image_upright_in_its_own(capsys):
    Path("data").mkdir()
    upright = noise_picture(0, (20, 12))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save("data/turned.png", exif=exif)
    noise_picture(1, (36, 60)).save("data/wide.png")
    noise_picture(2, (8, 8)).save("data/small.png")
    succeed("check-data data --image-size 16 --buckets --dump dump --sheet sheet.png")
    output = capsys.readouterr().out
    assert "Buckets (width x height): 3\n  20x12: 1\n  16x16: 1, of which 1 enlarged\n  12x20: 1\n" in output
    assert np.array_equal(pixels("dump/turned.png.png"), upright) and pixels("dump/wide.png.png").shape == (12, 20, 3)


@pytest.mark.parametrize(
    ("caption", "expected"),
    [("a dog", "sks, a dog"), ("", "sks"), ("a SKS dog", "a SKS dog"), ("tasks", "sks, tasks")],
)
def test_a_trigger_begins_only_the_captions_that_lack_it(caption, expected):
    assert choices_of(caption, TextOptions(trigger_word="sks")) == [Caption(expected)]


def test_bars_fix_the_tags_at_either_end_and_do_not_train():
    (caption,) = choices_of("a, b ||| c, d|||e", TextOptions(trigger_word="sks", caption_marks=True))
    assert {caption.shuffled(1, key) for key in range(20)} == {"sks, a, b, c, d, e", "sks, a, b, d, c, e"}
    assert choices_of("[trigger] ||| a", TextOptions())[0].plain == "[trigger] ||| a"  # as an earlier run began


def test_shuffling_keeps_the_first_tags_and_gives_every_order_of_the_rest_alike():
    orders = Counter(Caption("sks,one , a,b b,, c").shuffled(2, key) for key in range(600))
    assert len(orders) == 6 and min(orders.values()) > 70
    assert all(
        order.startswith("sks, one, ") and sorted(order.split(", ")[2:]) == ["a", "b b", "c"] for order in orders
    )


def test_the_innermost_numbered_folder_gives_the_repeats():
    assert repeat_folder_of("2_set/10_sks dog/more/7_1.png") == (10, "sks dog")
    assert repeat_folder_of("dogs/7_1.png") is None
    for name in ("0_none/a.png", "2024_holiday/a.png"):
        with pytest.raises(TrainerError, match="Rename its folder"):
            check_repeats(repeat_folder_of(name), name)
