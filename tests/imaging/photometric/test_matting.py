"""Foreground color estimation, and the bounding box of a matte's subject."""

import numpy as np

from easel.imaging.core.geometry import Box, Size
from easel.imaging.photometric.matting import estimate_foreground_color, find_subject_box


def test_foreground_estimate_removes_the_background_from_a_soft_edge():
    alpha = np.tile(np.linspace(-1, 2, 60, dtype=np.float32).clip(0, 1), (40, 1))
    foreground, background = np.float32([0.8, 0.2, 0.1]), np.float32([0.1, 0.9, 0.5])
    result = estimate_foreground_color(background + alpha[..., None] * (foreground - background), alpha)
    assert result.dtype == np.float32
    assert np.allclose(result[alpha > 0], foreground, atol=1e-4)


def test_subject_box_excludes_an_isolated_pixel_and_is_rescaled_to_the_image():
    alpha = np.zeros((50, 80), np.float32)
    alpha[10:30, 20:60], alpha[45, 75] = 1, 1
    assert find_subject_box(alpha, 0.5, Size(100, 160)) == Box(20, 40, 60, 120)
