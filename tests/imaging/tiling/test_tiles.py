"""Split Tiles and Merge Tiles."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from easel.harness.calls import call_node
from easel.harness.tiling import add_random_texture, measure_seams, merge_tiles_baseline
from easel.nodes.tiles import MergeTiles, SplitTiles


@settings(max_examples=20)
@given(st.integers(9, 200), st.integers(9, 200), st.floats(0.05, 0.5), st.sampled_from([3, 4]))
def test_tiles_cover_any_size_and_merge_back_to_the_input(height, width, overlap, channels):
    images = torch.rand(2, height, width, channels)
    tiles, masks, tiling, seeds = call_node(SplitTiles, image=images, panel_size=64, overlap=overlap)
    assert {tile.shape for tile in tiles} == {(1, 64, 64, 3)}
    assert len(set(seeds)) == len(masks) == len(tiles)
    assert torch.allclose(call_node(MergeTiles, tiles=tiles, tiling=[tiling]), images, atol=1e-4)
    assert not merge_tiles_baseline([0 * tile for tile in tiles], tiling, feathered=True).any()


def test_seams_have_no_color_step_or_contrast_loss():
    tiles, _, tiling, _ = call_node(SplitTiles, image=0.4 + 0.2 * torch.rand(1, 440, 440, 3), panel_size=256)
    results = add_random_texture(tiles)
    step, texture = measure_seams(call_node(MergeTiles, tiles=results, tiling=[tiling]), tiling)
    assert step < 1.25
    assert 0.93 < texture < 1.07
    step, texture = measure_seams(merge_tiles_baseline(results, tiling, feathered=True), tiling)
    assert step > 1.5
    assert texture < 0.8


def test_subject_is_bit_identical_and_its_tiles_are_skipped():
    image, subject = torch.rand(1, 100, 240, 3) / 2 + 0.25, torch.zeros(1, 100, 240)
    subject[:, :, :130] = 1
    tiles, masks, tiling, _ = call_node(SplitTiles, image=image, subject_mask=subject, panel_size=64)
    assert len(tiles) == 6
    assert not masks[0][..., :40].any()
    assert masks[-1].all()
    doubled = [tile.repeat_interleave(2, 1).repeat_interleave(2, 2) for tile in add_random_texture(tiles)]
    merged = call_node(MergeTiles, tiles=doubled, tiling=[tiling])
    assert torch.equal(merged[:, :, :130], image[:, :, :130])
    assert (merged != image)[:, :, 135:].all()


def test_fully_masked_image_raises():
    with pytest.raises(ValueError, match="nothing to refine"):
        call_node(SplitTiles, image=torch.rand(1, 100, 100, 3), subject_mask=torch.ones(100, 100))


def test_tile_count_above_the_limit_raises():
    with pytest.raises(ValueError, match="limit of 4096"):
        call_node(SplitTiles, image=torch.zeros(1, 1, 1, 3).expand(1, 6000, 6000, 3), panel_size=64)


def test_missing_tile_raises():
    tiles, _, tiling, _ = call_node(SplitTiles, image=torch.rand(1, 100, 100, 3), panel_size=64)
    with pytest.raises(ValueError, match="has 3 of 64x64 but `tiling` describes 4"):
        call_node(MergeTiles, tiles=tiles[1:], tiling=[tiling])
