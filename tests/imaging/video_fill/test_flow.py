"""Flow completion, and the interpolation that it and the boundary matching share."""

import cv2
import numpy as np
import skimage.data
from hypothesis import given, settings
from hypothesis import strategies as st

from easel.imaging.core.convolution_pyramid import interpolate_inverse_distance
from easel.imaging.core.geometry import Box
from easel.imaging.pipelines.video_fill.edge_interpolation import interpolate_along_edges
from easel.imaging.pipelines.video_fill.flow_completion import FlowField, create_box_grid, estimate_completed_flow

SEEDS = st.integers(0, 10**6)
GRAVEL = cv2.GaussianBlur(skimage.data.gravel(), (0, 0), 1.5)


@settings(max_examples=25)
@given(st.integers(-3, 3), st.integers(-3, 3))
def test_a_translation_is_completed_across_a_static_hole(dy, dx):
    hole_mask = np.pad(np.ones((12, 12), bool), 34)
    source, target = GRAVEL[20:100, 20:100].copy(), GRAVEL[20 - dy :, 20 - dx :][:80, :80].copy()
    source[hole_mask] = target[hole_mask] = 255
    flow = estimate_completed_flow(source, target, hole_mask, hole_mask)[..., :2]
    assert np.abs(flow[hole_mask] - (dx, dy)).mean() < 0.5


@settings(max_examples=25)
@given(SEEDS)
def test_the_backward_map_inverts_the_forward_map(seed):
    rng = np.random.default_rng(seed)
    homography = np.eye(3) + rng.normal(size=(3, 3)) * [[0.02, 0.02, 9], [0.02, 0.02, 9], [1e-4, 1e-4, 0]]
    field = FlowField(Box(10, 30, 130, 190), homography, rng.uniform(-2, 2, (3, 4, 3)).astype(np.float32))
    points = create_box_grid(Box(40, 60, 100, 160))
    assert np.abs(field.map_backward(field.map_forward(points)[0])[0] - points).max() < 0.1


@settings(max_examples=40)
@given(SEEDS, st.integers(1, 40), st.integers(1, 300), st.integers(1, 4))
def test_inverse_distance_interpolation_stays_in_the_range_of_its_samples(seed, height, width, block_size):
    rng = np.random.default_rng(seed)
    weight = rng.random((height, width)) * (rng.random((height, width)) < 0.02)
    weight[0, 0] = 1
    values = np.where(weight[..., None] > 0, rng.uniform(2, 3, (height, width, 3)), 100).astype(np.float32)
    assert np.abs(interpolate_inverse_distance(values, weight, block_size) - 2.5).max() < 0.501


@settings(max_examples=25)
@given(st.sampled_from([-1, 0, 1]), st.floats(0.6, 1.2), st.floats(0, 6))
def test_stripes_are_continued_across_a_thin_hole(slope, frequency, phase):
    y, x, _ = np.indices((40, 25, 3))
    expected = (0.5 + 0.4 * np.sin(frequency * (y + slope * x) + phase)).astype(np.float32)
    hole_mask = np.pad(np.ones((24, 3), bool), ((8, 8), (11, 11)))
    result = interpolate_along_edges(np.where(hole_mask[..., None], np.float32(0.5), expected), hole_mask)
    assert np.abs(result - expected)[hole_mask].mean() < 0.05
