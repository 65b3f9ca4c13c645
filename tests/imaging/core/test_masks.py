"""Mask normalization and inpaint regions. Both are computed by tiles, which must not affect the result."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from easel.imaging.core.geometry import Size
from easel.imaging.core.mask_inputs import parse_masks
from easel.imaging.core.mask_normalization import MIN_EDGE_GRADIENT, harden_steep_edges, normalize_mask
from easel.imaging.core.masks import add_blend_band, build_inpaint_region

SEEDS = st.integers(0, 2**16)


def make_random_blocks(seed, blur_size):
    cells = np.random.default_rng(seed).random((9, 12)) > 0.9
    cells[4, 5] = True
    return ndimage.uniform_filter(np.kron(cells, np.ones((43, 47), np.float32)), blur_size).clip(0, 1)


@settings(max_examples=10)
@given(SEEDS, st.integers(0, 40), st.integers(0, 60))
def test_blend_band_follows_the_euclidean_distance(seed, grow, blend):
    mask = make_random_blocks(seed, 1)
    distance, weight = ndimage.distance_transform_edt(mask == 0), add_blend_band(mask.copy(), grow, blend)
    assert np.array_equal(weight == 1, distance <= grow)
    assert np.array_equal(weight > 0, distance <= grow + blend)


@given(st.integers(0, 2**31), st.integers(0, 40), st.integers(0, 40))
def test_grow_and_blend_are_euclidean_distances_across_tiles(seed, grow, blend):
    mask = np.random.default_rng(seed).random((300, 340)) < 1e-4
    mask[120:140, 125:131] = True
    region = build_inpaint_region(mask.astype(np.float32), Size(300, 340), grow, blend)
    weight, distance = np.zeros(mask.shape, np.float32), ndimage.distance_transform_edt(~mask)
    weight[region.box.slices] = region.weight

    assert (weight[distance <= grow] == 1).all()
    assert (weight[distance >= grow + 1] < 1).all()
    assert np.array_equal(weight > 0, distance <= grow + blend)


@given(st.integers(0, 59), st.integers(0, 89), st.sampled_from([(20, 30), (46, 69), (60, 90), (150, 225), (200, 300)]))
def test_one_mask_pixel_covers_its_footprint_at_any_resolution(row, column, image_size):
    mask, scale = np.zeros((60, 90), np.float32), image_size[0] / 60
    mask[row, column] = 0.01
    region = build_inpaint_region(mask, Size(*image_size), 0, 0)
    assert (region.weight == 1).all()
    assert region.box.top - 1e-6 <= row * scale < region.box.top + 1
    assert region.box.right - 1 < (column + 1) * scale <= region.box.right + 1e-6


@settings(max_examples=10)
@given(SEEDS, st.integers(3, 30))
def test_steep_edges_become_1_and_fades_are_unchanged(seed, blur_size):
    mask = make_random_blocks(seed, blur_size)
    is_edge = (ndimage.morphological_gradient(mask, 5) > MIN_EDGE_GRADIENT) & (mask > MIN_EDGE_GRADIENT / 2)
    assert np.array_equal(harden_steep_edges(mask.copy()), np.where(is_edge, 1, mask))


@pytest.mark.parametrize("width", [60, 3000])
def test_tail_of_a_fade_is_neither_noise_nor_a_stroke(width):
    fade = (torch.linspace(-0.2, 1.2, width).clamp(0, 1) * 255).round().expand(1, 80, -1) / 255
    assert torch.equal(parse_masks(fade, "mask"), fade)
    assert np.allclose(normalize_mask(fade[0].numpy()), (fade[0] / 0.9).clamp(max=1).numpy(), atol=3 / 255)


@pytest.mark.parametrize(("opacity", "gap"), [(0.5, 30), (0.5, 0), (0.25, 0), (0.1, 30)])
def test_small_translucent_stroke_beside_an_opaque_one_normalizes_to_1(opacity, gap):
    mask = np.zeros((300, 400), np.float32)
    mask[50:250, 20:220] = 1
    mask[130:170, 220 + gap : 260 + gap] = opacity
    assert np.array_equal(normalize_mask(mask), np.ceil(mask))


def test_stroke_does_not_rescale_a_separate_fade():
    mask = np.zeros((100, 400), np.float32)
    mask[:, :200], mask[20:80, 300:360] = np.linspace(1, 0, 200), 0.5
    assert normalize_mask(mask)[50, 100] == pytest.approx(0.5 / 0.9, abs=0.01)


@pytest.mark.parametrize("opacity", [0.5, 0.3, 0.15])
@pytest.mark.parametrize("noise_level", [0, 5 / 255])
def test_translucent_stroke_touching_an_opaque_one_normalizes_to_1_despite_noise(opacity, noise_level):
    mask = torch.zeros(1, 300, 400)
    mask[:, 50:250, 20:220], mask[:, 130:170, 220:260] = 1, opacity
    noise = noise_level * torch.rand(mask.shape, generator=torch.Generator().manual_seed(0))
    normalized = normalize_mask(parse_masks((mask + noise).clamp(max=1), "mask")[0].numpy())
    assert normalized[132:168, 222:258].min() > 0.99
