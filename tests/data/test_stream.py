import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.core.batch import Batch, Condition
from ddpm_trainer.data.dataset import DataReader
from ddpm_trainer.data.stream import augment, example_indices
from ddpm_trainer.training.schedule import split_batch
from tests.helpers import assert_identical, column, write_pictures

CPU = torch.device("cpu")


def dataset(location, **usage):
    return DataReader(print).dataset(ReadingOptions(data=str(location)), UsageOptions(**usage))


@given(st.integers(0, 2**40), st.integers(1, 60), st.integers(1, 90), st.integers(1, 12))
def test_each_example_comes_once_a_pass_for_any_size_batch_and_layout(seed, examples, batch_size, parts):
    seen = []
    for step in range(-(-3 * examples // batch_size)):
        for share in split_batch(batch_size, min(parts, batch_size)):
            seen += example_indices(seed, examples, step * batch_size + share.start, len(share)).tolist()
    passes = [tuple(seen[lap * examples : (lap + 1) * examples]) for lap in range(3)]
    assert all(sorted(each) == list(range(examples)) for each in passes)
    assert examples < 12 or len(set(passes)) == 3


def test_a_batch_is_the_same_whole_or_in_parts_at_any_step(pictures):
    stream = dataset(pictures, flip=True, shift=2, class_conditional=True).stream
    for step in (1, 10**7):
        whole = stream.batch_at(3, step, range(7), 7, CPU)
        parts = [stream.batch_at(3, step, share, 7, CPU) for share in split_batch(7, 3)]
        for field in ("images", "keys", "positions"):
            assert_identical(getattr(whole, field), torch.cat([getattr(part, field) for part in parts]))
        assert_identical(whole.condition, Condition.join([part.condition for part in parts]))
    assert whole.images.min() == -1 and whole.images.max() <= 1


def test_flips_and_shifts_are_drawn_evenly_for_each_example():
    dot = torch.zeros(9000, 1, 5, 9)
    dot[:, :, 2, 2] = 1
    batch = Batch(dot, Condition(), keys=torch.arange(9000), positions=torch.arange(9000), global_size=9000)
    counts = augment(batch, UsageOptions(flip=True, shift=1)).images.sum(0)[0]
    expected = torch.zeros(5, 9)
    expected[1:4, 1:4] = expected[1:4, 5:8] = 500
    torch.testing.assert_close(counts, expected, rtol=0.15, atol=0)


def test_the_held_out_side_is_stable_and_holds_copies_together():
    def sides(name, images):
        np.save(name, images)
        data = dataset(name, held_out=0.25)
        return [{image.tobytes() for image in each.store.pixels[each.rows]} for each in (data.training, data.held_out)]

    images = np.random.default_rng(0).integers(0, 256, (800, 8, 8, 3), np.uint8)
    (_, few), (training, many) = (
        sides("few.npy", images[:400]),
        sides("many.npy", np.concatenate([images[::-1], images])),
    )
    assert few < many and not many & training and 160 < len(many) < 240


def test_a_separate_folder_is_validated_with_the_same_noise_each_time(tiny):
    write_pictures("other", 3, first=20)
    tiny("--out run --val-data other --steps 2 --save-every 1 --lr 1e-12")
    first, second = column("run", "val/loss")
    assert abs(first - second) < 1e-6 < abs(np.diff(column("run", "loss"))[0])
