import math

import pytest
import torch

from ddpm_trainer.data.warps import LABELS, apply_labels, draw_labels

MIRROR, ZOOM, TURN, STRETCH, ACROSS, DOWN = range(LABELS)
HEIGHT, WIDTH = 64, 96


def with_label(index, value=1.0):
    labels = torch.zeros(1, LABELS)
    labels[0, index] = value
    return labels


def places():
    """Each pixel's distance from the middle, downward and across."""
    return torch.meshgrid(torch.arange(HEIGHT) - (HEIGHT - 1) / 2, torch.arange(WIDTH) - (WIDTH - 1) / 2, indexing="ij")


def spot_after(labels, down, across):
    y, x = places()
    spot = (-((y - down) ** 2 + (x - across) ** 2) / 8).exp()
    warped = apply_labels(spot[None, None], labels)[0, 0]
    return [float((warped * axis).sum() / warped.sum()) for axis in (y, x)]


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (MIRROR, (10, -20)),
        (ZOOM, (10 * 2**0.2, 20 * 2**0.2)),
        (STRETCH, (10 * 2**-0.1, 20 * 2**0.1)),
        (ACROSS, (10, 20 - WIDTH / 16)),
        (DOWN, (10 - HEIGHT / 16, 20)),
    ],
)
def test_a_label_of_one_moves_a_spot_as_stated(index, expected):
    assert spot_after(with_label(index), 10, 20) == pytest.approx(expected, abs=0.05)


def test_a_turn_keeps_distances_in_an_oblong_image():
    down, across = spot_after(with_label(TURN), 10, 20)
    assert math.hypot(down, across) == pytest.approx(math.hypot(10, 20), abs=0.05)
    assert math.degrees(math.atan2(10, 20) - math.atan2(down, across)) == pytest.approx(15, abs=0.2)


def test_an_image_with_no_warp_keeps_its_very_pixels_beside_a_warped_one():
    images = 2 * torch.rand(2, 3, 9, 7, generator=torch.Generator().manual_seed(0)) - 1
    warped = apply_labels(images, torch.cat([torch.zeros(1, LABELS), with_label(ZOOM)]))
    assert torch.equal(warped[0], images[0]) and not torch.allclose(warped[1], images[1], atol=0.1)
    assert warped.abs().max() <= 1


def test_each_warp_is_drawn_on_its_own_with_the_probability_and_by_the_example_alone():
    keys = torch.arange(20_000) * 7919
    labels = draw_labels(keys, 0.3)
    assert labels.ne(0).float().mean(0).tolist() == pytest.approx([0.3] * LABELS, abs=0.015)
    assert labels.eq(0).all(1).float().mean() == pytest.approx(0.7**LABELS, abs=0.01)
    assert labels[:, MIRROR].unique().tolist() == [0, 1]
    amounts = labels[:, 1:][labels[:, 1:] != 0]
    assert (amounts.mean(), amounts.std()) == pytest.approx((0, 1), abs=0.03)
    assert torch.equal(draw_labels(keys[5:9], 0.3), labels[5:9])
