from itertools import pairwise

import torch
from hypothesis import given
from hypothesis import strategies as st

from ddpm_trainer.diffusion.tiling import blend, blocks, tile_starts

sides = st.integers(4, 9)
room = st.integers(0, 30)


@given(sides, room, st.integers(1, 4))
def test_tiles_reach_from_end_to_end_on_the_grid_and_overlap_by_a_quarter(side, more, multiple):
    tile, length = multiple * side, multiple * (side + more)
    starts = tile_starts(length, tile, multiple)
    assert (starts[0], starts[-1] + tile) == (0, length)
    assert all(start % multiple == 0 for start in starts)
    assert all(0 < second - first <= 0.75 * tile for first, second in pairwise(starts))


@given(sides, sides, room, room, st.integers(3, 40))
def test_blocks_keep_each_position_once_and_blending_gives_back_what_tiles_agree_on(high, wide, down, across, side):
    picture = torch.rand(1, 2, high + down, wide + across)
    rebuilt = torch.zeros_like(picture)
    for area, tiles, kept in blocks(picture.shape[2:], (high, wide), 1, side):
        blended = blend(tiles, lambda windows, part=area.of(picture): torch.cat([w.of(part) for w in windows]), 3)  # noqa: B008
        kept.of(rebuilt).add_(kept.inside(area).of(blended))
        assert area.height <= side + 6 * high
    torch.testing.assert_close(rebuilt, picture)


def test_tiles_that_disagree_fade_into_one_another():
    (block,) = blocks((32, 56), (32, 32), 1, 100)
    blended = blend(block.tiles, lambda windows: torch.full((1, 1, 32, 32), float(windows[0].left > 0)), 1)
    assert blended[0, 0, :, [0, -1]].unique().tolist() == [0, 1]
    assert blended.diff(dim=3).abs().max() < 0.25  # a plain mean would have steps of 0.5
