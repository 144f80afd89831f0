"""How the frozen network is shown an image."""

import pytest
import torch
import torch.nn.functional as F

from ddpm_trainer.core.randomness import Purpose, child_keys, uniform
from ddpm_trainer.data.stream import shift
from ddpm_trainer.models.viewpoints import seen_from_viewpoints

KEYS = child_keys(1, torch.arange(200))


def test_without_a_zoom_it_only_moves_by_whole_pixels():
    images = torch.randn(len(KEYS), 3, 6, 9)
    assert torch.equal(seen_from_viewpoints(images, KEYS, 1, 0), shift(images, uniform(KEYS, Purpose.JITTER, [2]), 1))


@pytest.mark.parametrize("scale", [0.5, 2])
def test_scaling_is_bilinear_interpolation_of_the_moved_image(scale):
    images = torch.randn(len(KEYS), 1, 12, 16)
    expected = F.interpolate(
        seen_from_viewpoints(images, KEYS, 1, 0), scale_factor=scale, mode="bilinear", antialias=True
    )
    inner = (..., slice(2, -2), slice(2, -2))
    torch.testing.assert_close(seen_from_viewpoints(images, KEYS, scale, 0)[inner], expected[inner])


def test_the_zoom_spans_its_octaves_is_alike_on_both_axes_and_depends_on_the_key_alone():
    ramps = torch.stack(torch.meshgrid(torch.arange(32.0), torch.arange(48.0), indexing="ij")).expand(200, -1, -1, -1)
    seen = seen_from_viewpoints(ramps, KEYS, 1, 0.25)
    down, across = seen[:, 0, 17, 24] - seen[:, 0, 16, 24], seen[:, 1, 16, 25] - seen[:, 1, 16, 24]
    torch.testing.assert_close(down, across, atol=1e-4, rtol=0)
    assert [down.log2().min(), down.log2().max()] == pytest.approx([-0.25, 0.25], abs=0.02)
    torch.testing.assert_close(seen_from_viewpoints(ramps[5:7], KEYS[5:7], 1, 0.25), seen[5:7])
