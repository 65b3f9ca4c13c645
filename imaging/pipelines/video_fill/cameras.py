"""Plane plus parallax (Irani and Anandan, 1996): the motion of a rigid scene from one image to others.

A depth here is a projective depth, which is 0 on a reference plane. A camera is the [3, 4] matrix on (x, y, 1, depth).
"""

from typing import NamedTuple

import numpy as np

from ...core.arrays import compute_squared_norm
from ...core.opencv import cv2
from ...core.transforms import to_homogeneous
from ...core.types import Array
from ...registration.epipolar import fit_epipolar_geometry
from ...registration.features import Matches

TRACKING_SIGMA = 0.1  # proxy pixels; the standard deviation of a tracked corner
MAX_PLANAR_RESIDUAL = 0.35  # proxy pixels; a scene is planar if homographies fit most corners this closely
MAX_RESIDUAL_RATIO = 0.55  # depths are accepted if they leave at most this fraction of the planar residual
COORDINATE_SCALE = 150  # about a proxy's radius; coordinates are divided by it for a well-conditioned fit


class Correspondences(NamedTuple):
    """The same N corners in S pairs of images, in units of about one proxy pixel."""

    starts: Array  # [S, N, 2]
    ends: Array  # [S, N, 2]
    weights: Array  # [S, N], 0 where a corner was not tracked


def append_projective_depth(points: Array, depths: Array) -> Array:
    return np.concatenate([to_homogeneous(points), np.broadcast_to(depths, points.shape[:-1])[..., None]], -1)


def compute_reprojection_residuals(cameras: Array, correspondences: Correspondences, depths: Array) -> Array:
    projected = append_projective_depth(correspondences.starts, depths) @ cameras.swapaxes(1, 2)
    return correspondences.ends - projected[..., :2] / projected[..., 2:]


def compute_per_pair_robust_weights(cameras: Array, correspondences: Correspondences, depths: Array) -> Array:
    """Return [S, N] Geman-McClure weights of the reprojection errors, scaled by each pair's weighted median.

    `compute_geman_mcclure_weights` has one unweighted median, which untracked corners would distort.
    """
    errors = compute_squared_norm(compute_reprojection_residuals(cameras, correspondences, depths))
    order = errors.argsort()
    cumulative = np.cumsum(np.take_along_axis(correspondences.weights, order, 1), 1, np.float64)
    medians = np.take_along_axis(
        errors, np.take_along_axis(order, (cumulative < cumulative[:, -1:] / 2).sum(1, keepdims=True), 1), 1
    )
    return correspondences.weights / (1 + errors / (4 * medians + TRACKING_SIGMA**2)) ** 2


def solve_cameras(correspondences: Correspondences, depths: Array, weights: Array) -> Array:
    """Return [S, 3, 4] cameras by the weighted direct linear transform, regularized towards the identity."""
    # The corners lie along the last axis, where NumPy is fastest.
    starts = append_projective_depth(correspondences.starts / COORDINATE_SCALE, depths).swapaxes(1, 2)
    ends, pair_count = correspondences.ends.swapaxes(1, 2) / COORDINATE_SCALE, len(starts)
    terms: Array = np.zeros((pair_count, 11, 2, starts.shape[2]))
    terms[:, :4, 0] = terms[:, 4:8, 1] = starts
    perspective_terms = starts[:, [0, 1, 3], None]
    np.multiply(perspective_terms, -ends[:, None], out=terms[:, 8:])
    weighted, terms = (design.reshape(pair_count, 11, -1) for design in (terms * weights[:, None, None], terms))
    displacements = (ends - starts[:, :2]).reshape(pair_count, -1, 1)
    update = np.linalg.solve(weighted @ terms.swapaxes(1, 2) + 1e-3 * np.eye(11), weighted @ displacements)[..., 0]
    cameras = np.eye(3, 4) + np.insert(update, 10, 0, 1).reshape(-1, 3, 4)
    return cameras * [[COORDINATE_SCALE], [COORDINATE_SCALE], [1]] / [COORDINATE_SCALE, COORDINATE_SCALE, 1, 1]


def fit_cameras(correspondences: Correspondences, depths: Array) -> Array:
    """Return [S, 3, 4] cameras by iteratively reweighted least squares. The images must be roughly aligned."""
    cameras: Array = np.tile(np.eye(3, 4), (len(correspondences.weights), 1, 1))
    for _ in range(4 if len(depths) else 0):
        cameras = solve_cameras(
            correspondences, depths, compute_per_pair_robust_weights(cameras, correspondences, depths)
        )
    return cameras


def solve_projective_depths(cameras: Array, correspondences: Correspondences, weights: Array) -> Array:
    """Return the [N] depths of the corners by weighted linear triangulation."""
    on_plane = to_homogeneous(correspondences.starts) @ cameras[..., :3].swapaxes(1, 2)
    parallax = correspondences.ends * on_plane[..., 2:] - on_plane[..., :2]
    directions = cameras[:, None, :2, 3] - correspondences.ends * cameras[:, None, 2:, 3]
    projections = (weights * (directions * parallax).sum(-1)).sum(0)
    return projections / ((weights * compute_squared_norm(directions)).sum(0) + 1e-6)


def fit_planar_scene(correspondences: Correspondences) -> tuple[Array, Array, Array]:
    """Return [S, 3, 4] cameras that are homographies, [N] depths of 0, and [N] confidences of 1."""
    zero_depths = np.zeros(correspondences.weights.shape[1])
    return fit_cameras(correspondences, zero_depths), zero_depths, np.ones_like(zero_depths)


def reconstruct_plane_plus_parallax(correspondences: Correspondences) -> tuple[Array, Array, Array]:
    """Return [S, 3, 4] cameras, [N] depths and their [N] confidences, by alternating resection and triangulation.

    All pairs start at one image. The depths are 0 if the scene is planar.
    """
    planar_solution, is_tracked = fit_planar_scene(correspondences), correspondences.weights > 0
    planar_cameras, zero_depths, _ = planar_solution

    def measure_pair_errors(cameras: Array, depths: Array) -> Array:
        errors = compute_squared_norm(compute_reprojection_residuals(cameras, correspondences, depths)) ** 0.5
        return np.array(
            [
                np.percentile(error[mask], 80) if mask.any() else 0
                for error, mask in zip(errors, is_tracked, strict=True)
            ]
        )

    if (planar_errors := measure_pair_errors(planar_cameras, zero_depths)).max() < MAX_PLANAR_RESIDUAL:
        return planar_solution
    widest = int((planar_errors * is_tracked.sum(1) ** 2).argmax())  # the pair with the widest baseline
    matches = Matches(correspondences.starts[widest], correspondences.ends[widest]).select_subset(is_tracked[widest])
    if (epipolar := fit_epipolar_geometry(matches, 0.5)) is None:
        return planar_solution
    cameras, weights = planar_cameras.copy(), correspondences.weights * (np.arange(len(is_tracked)) == widest)[:, None]
    cameras[widest, :, 3] = epipolar.epipole
    for iteration in range(6):
        depths, has_depth = solve_projective_depths(cameras, correspondences, weights), weights.sum(0) > 0
        depths = depths / (float(np.percentile(np.abs(depths[has_depth]), 80)) + 1e-9)
        # In the first iteration only the widest pair has a camera from which to compute residuals.
        weights = weights if iteration else correspondences.weights * has_depth * (np.abs(depths) < 4)
        cameras = solve_cameras(correspondences, depths, weights)
        weights = compute_per_pair_robust_weights(cameras, correspondences, depths)
    if measure_pair_errors(cameras, depths).sum() > MAX_RESIDUAL_RATIO * planar_errors.sum():
        return planar_solution
    return cameras, depths, weights.sum(0) / (correspondences.weights.sum(0) + 1e-9)


def project_points(camera: Array, points: Array, depths: Array) -> Array:
    """Project [H, W, 2] float32 `points` at [H, W] `depths` through `camera`."""
    return cv2.perspectiveTransform(cv2.merge([points, depths]), camera[:, [0, 1, 3, 2]])


def get_plane_homography(camera: Array, depth: float) -> Array:
    """Return the homography that `camera` applies to the points at `depth`."""
    return np.column_stack([camera[:, :2], camera[:, 2] + depth * camera[:, 3]])


def compose_camera_with_homography(camera: Array, homography: Array) -> Array:
    """Return the camera that applies `homography` first, and then `camera`."""
    return np.column_stack([camera[:, :3] @ homography, camera[:, 3]])
