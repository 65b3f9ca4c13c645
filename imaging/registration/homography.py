"""Robust homography fits to feature matches. A homography maps target pixels to reference pixels."""

import numpy as np

from ..core.arrays import compute_squared_norm
from ..core.geometry import Box
from ..core.opencv import cv2
from ..core.transforms import get_box_center, get_box_corners, to_homogeneous, transform_points
from ..core.types import Array, BoolMask
from .features import Matches, sort_matches_by_distance

MIN_INLIERS = 8
NEIGHBOR_COUNTS = (16, 40, 100, 300)
MAX_ANISOTROPY = 6
MAX_SCALE_RATIO = 40


def compute_jacobians(homographies: Array, box: Box) -> Array:
    """Return the [N, 2, 2] Jacobians of [N, 3, 3] `homographies` at the center of `box`."""
    center = homographies @ to_homogeneous(get_box_center(box))
    depth = center[:, 2, None, None] + 1e-30
    return (homographies[:, :2, :2] - center[:, :2, None] / depth * homographies[:, 2:, :2]) / depth


def compute_local_scales(homographies: Array, box: Box) -> Array:
    """Return the [N] factors by which [N, 3, 3] `homographies` scale lengths at the center of `box`."""
    return np.sqrt(np.abs(np.linalg.det(compute_jacobians(homographies, box))))


def is_plausible_homography(homographies: Array, box: Box) -> BoolMask:
    """Whether each of [N, 3, 3] `homographies` maps `box` unmirrored, in front of the camera, and not degenerately."""
    depths = homographies[:, 2] @ to_homogeneous(get_box_corners(box)).T * np.sign(np.linalg.det(homographies))[:, None]
    # The singular values of a 2x2 matrix, in closed form.
    a, b, c, d = compute_jacobians(homographies, box).reshape(-1, 4).T
    rotation, reflection = np.hypot(a + d, c - b) / 2, np.hypot(a - d, c + b) / 2
    max_scale, min_scale = rotation + reflection, np.abs(rotation - reflection)
    return (
        (depths.min(1) * MAX_ANISOTROPY > np.abs(depths).max(1))
        & (max_scale < MAX_ANISOTROPY * min_scale)
        & (min_scale > 1 / MAX_SCALE_RATIO)
        & (max_scale < MAX_SCALE_RATIO)
    )


def fit_homography(matches: Matches, box: Box, tolerance: float, fast: bool = False) -> Array | None:
    """Fit a homography by RANSAC (USAC) with an inlier threshold of `tolerance` reference pixels.

    Return None if it has fewer than `MIN_INLIERS` inliers, or is implausible over `box` of the target.
    """
    if len(matches.target_points) < MIN_INLIERS:
        return None
    homography, inliers = cv2.findHomography(
        *matches, cv2.USAC_FAST if fast else cv2.USAC_DEFAULT, tolerance, maxIters=1500
    )
    if homography is None or inliers.sum() < MIN_INLIERS or not is_plausible_homography(homography[None], box)[0]:
        return None
    return homography


def find_inliers(homography: Array, matches: Matches, tolerance: float) -> BoolMask:
    """Return the `matches` whose transfer error is below `tolerance` reference pixels."""
    residuals = transform_points(homography, matches.target_points) - matches.reference_points
    return compute_squared_norm(residuals) < tolerance**2


def fit_local_homographies(matches: Matches, box: Box, tolerance: float) -> list[Array]:
    """Fit up to two homographies, by sequential RANSAC, to each of several growing neighborhoods of `box`."""
    matches, match_count = sort_matches_by_distance(matches, box), len(matches.target_points)
    homographies = []
    for neighbor_count in (*(count for count in NEIGHBOR_COUNTS if count < match_count), match_count):
        neighbors = matches.select_subset(np.arange(neighbor_count))
        for _ in range(2):
            if (homography := fit_homography(neighbors, box, tolerance)) is None:
                break
            homographies.append(homography)
            neighbors = neighbors.select_subset(~find_inliers(homography, neighbors, tolerance))
    return homographies
