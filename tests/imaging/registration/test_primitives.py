"""The geometry, interpolation and color fitting on which the alignment of references is built."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from easel.imaging.core.geometry import Box, Size
from easel.imaging.core.mask_components import split_connected_regions, split_elongated_region
from easel.imaging.core.masked_image import MaskedImage, crop_masked_image
from easel.imaging.core.masks import build_inpaint_region
from easel.imaging.core.push_pull import push_pull_fill
from easel.imaging.core.transforms import create_pixel_grid, get_crop_to_image_matrix, transform_points
from easel.imaging.photometric.color_transform import apply_color_transform, fit_color_transform
from easel.imaging.registration.epipolar import fit_epipolar_geometry
from easel.imaging.registration.features import Matches
from easel.imaging.registration.flow_interpolation import interpolate_flow

GENERATORS = st.integers(0, 2**16).map(np.random.default_rng)


@given(st.integers(0, 60), st.integers(0, 60), st.integers(200, 340), st.integers(1, 12))
def test_a_downscaled_crop_is_not_shifted(top, left, side_length, factor):
    coordinates = np.dstack([create_pixel_grid(Size(400, 400)), np.zeros((400, 400), np.float32)])
    box, size = Box(top, left, top + side_length, left + side_length), Size(*[side_length // factor] * 2)
    actual = crop_masked_image(MaskedImage(coordinates), box, size).rgb[..., :2]
    expected = transform_points(get_crop_to_image_matrix(box, size), create_pixel_grid(size))
    assert np.abs(actual - expected)[1:-1, 1:-1].max() < 0.15


@settings(max_examples=20)
@given(GENERATORS)
def test_three_coplanar_matches_determine_the_planes_homography(rng):
    points = rng.uniform([-1, -1, 3], [1, 1, 6], (60, 3))
    points[:3, :2] = [[-1, -1], [1, -1], [0, 1]]
    points[:10, 2] = 4 + points[:10, :2] @ rng.uniform(-0.5, 0.5, 2)
    target, reference = (500 * view[:, :2] / view[:, 2:] for view in (points, points + rng.uniform(0.2, 0.6, 3)))
    epipolar = fit_epipolar_geometry(Matches(target, reference), 0.1)
    homography = epipolar.compute_plane_homographies(target[None, :3], reference[None, :3])[0]
    assert np.abs(transform_points(homography, target[:10]) - reference[:10]).max() < 0.1


def test_flow_interpolation_follows_the_guides_edges():
    edge_guide, weight = np.zeros((90, 90, 3), np.float32), np.ones((90, 90), np.float32)
    edge_guide[:, 39:], weight[21:69, 21:69] = 1, 0
    flow = 6 * edge_guide[..., :2]
    guided_error, unguided_error = (
        np.abs(interpolate_flow(flow * weight[..., None], weight, guide)[0] - flow).mean()
        for guide in (edge_guide, 0 * edge_guide)
    )
    assert guided_error < unguided_error / 3


@settings(max_examples=20)
@given(GENERATORS)
def test_the_color_fit_is_robust_to_an_occluder(rng):
    target = rng.uniform(0.05, 0.9, (40, 40, 3)).astype(np.float32)
    source = (target ** rng.uniform(0.8, 1.4) * rng.uniform(0.4, 1, 3)).astype(np.float32)
    source[:4] = 0.3
    matched = apply_color_transform(source, fit_color_transform(source, target, np.ones((40, 40), bool)))
    assert np.abs(matched - target)[4:].mean() < 0.005


@pytest.mark.parametrize("with_tone_curve", [True, False])
@pytest.mark.parametrize("contrast", [0, 0.45])
@pytest.mark.parametrize("noise_sigmas", [(0.01, 0.01), (0.03, 0), (0, 0.03)])
def test_a_color_fit_to_noisy_gray_samples_preserves_a_saturated_color(noise_sigmas, contrast, with_tone_curve):
    rng, scene = np.random.default_rng(0), np.full((100, 100, 3), 0.6)
    scene[20:60, 20:70] -= contrast
    source, target = (rng.normal(scene, sigma).astype(np.float32) for sigma in noise_sigmas)
    matrix = fit_color_transform(source, target, np.ones((100, 100), bool), with_tone_curve)
    yellow = np.float32([[[0.9, 0.8, 0.3]]])
    assert apply_color_transform(yellow, matrix) == pytest.approx(yellow, abs=0.05)


@settings(max_examples=20)
@given(GENERATORS)
def test_components_and_their_sections_partition_the_regions_weight(rng):
    size = Size(300, 1400)
    mask, weight_sum = np.zeros((2, *size), np.float32)
    for top, left in rng.integers(0, [200, 1400], (4, 2)):
        mask[top : top + 9, left : left + 9] = 1
    mask[290, 50:1350] = 1
    region = build_inpaint_region(mask, size, 2, 3)
    components = split_connected_regions(region, size)
    sections = [section for component in components for section in split_elongated_region(component, size)]
    for section in sections:
        weight_sum[section.box.slices] += section.weight
    assert np.array_equal(weight_sum[region.box.slices], region.weight)
    assert len(sections) > len(components) > 1
    assert max(max(section.box.size) for section in sections) < 500


@pytest.mark.parametrize(("shape", "block_size"), [((64, 32, 3), 1), ((63, 50), 4), ((32, 65, 4), 2)])
def test_push_pull_is_a_convex_combination_of_the_valid_values(shape, block_size):
    rng = np.random.default_rng(0)
    values, valid_mask = rng.uniform(0.4, 0.6, shape).astype(np.float32), rng.random(shape[:2]) < 0.5
    valid_mask[8:28, 8:28] = False
    values[~valid_mask] = np.nan
    filled = push_pull_fill(values, valid_mask, block_size)
    assert filled.shape == shape
    assert filled.min() >= 0.4 - 1e-5
    assert filled.max() <= 0.6 + 1e-5


def test_push_pull_keeps_the_valid_values_and_interpolates_monotonically_between_them():
    values, valid_mask = np.zeros((32, 64), np.float32), np.ones((32, 64), bool)
    values[:, 48:], valid_mask[:, 16:48] = 1, False
    filled = push_pull_fill(values, valid_mask)
    assert np.array_equal(filled[valid_mask], values[valid_mask])
    assert np.diff(filled).min() >= -1e-6
    assert np.diff(filled).max() < 0.5  # nearest-neighbor filling would leave a step of 1
