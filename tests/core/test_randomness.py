import torch

from ddpm_trainer.core.randomness import Purpose, child_keys, normal, root_key, uniform, uniforms


def test_keys_are_splitmix64():
    """The reference generator's first outputs from the seed 1234567."""
    outputs = [key % 2**64 for key in child_keys(1234567, torch.arange(3)).tolist()]
    assert outputs == [6457827717110365317, 3203168211198807973, 9817491932198370423]


def test_noise_is_standard_normal_and_unrelated_between_keys_and_purposes():
    keys = child_keys(root_key(0, Purpose.EXAMPLE, 1), torch.arange(2))
    draws = torch.cat([normal(keys, purpose, [200_000]) for purpose in (Purpose.NOISE, Purpose.NOISE_LEVEL)])
    torch.testing.assert_close(draws.cov(), torch.eye(4), atol=0.01, rtol=0)
    assert draws.mean().abs() < 0.005
    assert abs(draws.pow(4).mean() - 3) < 0.05


def test_a_row_depends_on_its_key_alone():
    keys = child_keys(5, torch.arange(7))
    assert torch.equal(uniform(keys, Purpose.NOISE, [12])[3:], uniform(keys[3:], Purpose.NOISE, [12]))


def test_one_pass_for_several_purposes_gives_the_top_bits_of_each_ones_own_generator():
    keys = child_keys(5, torch.arange(7))
    shapes = {Purpose.NOISE_LEVEL: (), Purpose.NOISE: (3, 50), Purpose.CAPTION: (2,)}
    for purpose, values in uniforms(keys, shapes).items():
        bits = child_keys(child_keys(keys, int(purpose))[:, None], torch.arange(values[0].numel()))
        assert values.shape == (7, *shapes[purpose])
        assert values.flatten().tolist() == [((each % 2**64 >> 41) + 0.5) / 2**23 for each in bits.flatten().tolist()]
