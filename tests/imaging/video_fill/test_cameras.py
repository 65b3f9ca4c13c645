"""Plane-plus-parallax reconstruction from tracked corners, and keyframe selection."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from easel.imaging.pipelines.video_fill.cameras import (
    Correspondences,
    compute_reprojection_residuals,
    reconstruct_plane_plus_parallax,
)
from easel.imaging.pipelines.video_fill.selection import choose_keyframes
from easel.imaging.pipelines.video_fill.tracking import FrameTracks, Shot


def simulate_correspondences(seed, depth_range):
    """Return noisy and exact tracks of a translating pinhole camera. The first 10% are outliers, and 20% are lost."""
    rng = np.random.default_rng(seed)
    starts, depths = rng.uniform(-150, 150, (120, 2)), rng.uniform(*depth_range, 120)
    direction = rng.normal(size=3)
    translations = np.array([-1, -0.5, 0.5, 1])[:, None] * 0.15 * direction / np.linalg.norm(direction)
    points = np.c_[starts / 300, np.ones(120)] * depths[:, None] + translations[:, None]
    ends = 300 * points[..., :2] / points[..., 2:]
    noisy_ends = ends + rng.normal(0, 0.05, ends.shape) + rng.normal(0, 4, ends.shape) * (np.arange(120) < 12)[:, None]
    starts, weights = np.broadcast_to(starts, ends.shape), 1.0 * (rng.random((4, 120)) < 0.8)
    return Correspondences(starts, noisy_ends, weights), Correspondences(starts, ends, weights)


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.booleans())
def test_reconstruction_detects_parallax_and_reprojects_the_inliers(seed, has_parallax):
    noisy, exact = simulate_correspondences(seed, (2, 8) if has_parallax else (5, 5))
    cameras, depths, _ = reconstruct_plane_plus_parallax(noisy)
    errors = np.linalg.norm(compute_reprojection_residuals(cameras, exact, depths), axis=-1)
    assert depths.any() == has_parallax
    assert np.percentile(errors[:, 12:], 90) < 0.25


@given(st.integers(0, 50), st.lists(st.integers(0, 12), min_size=1, max_size=70))
def test_each_frame_has_one_or_two_keyframes_whose_weights_sum_to_one(first_index, lost_track_counts):
    frames = {
        index: FrameTracks(np.arange(first_id, first_id + 20), np.zeros((20, 2)), np.eye(3))
        for index, first_id in enumerate(np.cumsum(lost_track_counts), first_index)
    }
    keyframes = choose_keyframes(Shot(frames))
    for index in frames:
        weights = [frame_weights[index] for frame_weights in keyframes.values() if index in frame_weights]
        assert len(weights) <= 2
        assert sum(weights) == pytest.approx(1)
    # The pipeline looks a keyframe up by its first frame.
    assert len({min(frame_weights) for frame_weights in keyframes.values()}) == len(keyframes)
