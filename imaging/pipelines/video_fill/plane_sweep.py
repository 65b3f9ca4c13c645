"""Projective depth behind a region, by plane-sweep stereo (Collins, 1996)."""

from collections.abc import Sequence

import numpy as np

from ...core.geometry import Box, Size
from ...core.morphology import erode_mask
from ...core.opencv import cv2
from ...core.push_pull import push_pull_fill
from ...core.transforms import get_box_corners, to_homogeneous
from ...core.types import Array
from .cameras import get_plane_homography

MAX_PLANE_COUNT = 16
DISPARITY_STEP = 1.0  # pixels between consecutive planes, in the source with the widest baseline
MAX_COST = 0.06
PATCH_SIZE = 5
PRIOR_WEIGHT = 0.3  # of a prior of half `MAX_COST`, so that a depth with no observations does not win


def estimate_depth_by_plane_sweep(
    images: Sequence[Array], cameras: Sequence[Array], size: Size, corner_depths: Array
) -> Array:
    """Return the depths, on a grid of `size` and in the range of `corner_depths`, at which `images` agree best.

    `images` are grayscale, and NaN where invalid. `cameras` map the grid to them.
    """
    low, high = np.percentile(corner_depths, [1, 99])
    low, high = low - 0.1 * (high - low), high + 0.1 * (high - low)
    corners = to_homogeneous(get_box_corners(Box.from_size(size))).T
    near, far = (np.array([get_plane_homography(camera, end) @ corners for camera in cameras]) for end in (low, high))
    max_disparity = np.linalg.norm(near[:, :2] / near[:, 2:] - far[:, :2] / far[:, 2:], axis=1).max()
    plane_depths = np.linspace(low, high, int(np.clip(max_disparity / DISPARITY_STEP, 5, MAX_PLANE_COUNT)))
    costs, warped = np.empty((len(plane_depths), *size), np.float32), np.empty((len(images), *size), np.float32)
    flags, patch_shape = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (PATCH_SIZE, PATCH_SIZE)
    for depth, cost in zip(plane_depths, costs, strict=True):
        for image, camera, out in zip(images, cameras, warped, strict=True):
            cv2.warpPerspective(
                image, get_plane_homography(camera, depth), size[::-1], out, flags, borderValue=(np.nan,)
            )
        count = np.isfinite(warped).sum(0, dtype=np.float32)
        mean = np.fmax(warped, 0).sum(0) / np.maximum(count, 1)  # fmax turns NaN into 0
        deviation = cv2.blur(np.fmax(np.abs(warped - mean).clip(max=MAX_COST), 0).sum(0), patch_shape)
        support = cv2.blur(np.maximum(count - 1, 0), patch_shape)
        # A minimum filter gives shiftable windows, so that a patch that straddles two depths does not decide.
        cost[:] = erode_mask((deviation + PRIOR_WEIGHT * MAX_COST / 2) / (support + PRIOR_WEIGHT), 1, square=True)
    costs += 0.5 * np.stack([cv2.blur(cost, (15, 15)) for cost in costs])
    # Equiangular line fitting locates the minimum between the planes.
    best = costs.argmin(0).clip(1, len(plane_depths) - 2)[None]
    before, min_cost, after = (np.take_along_axis(costs, best + step, 0)[0] for step in (-1, 0, 1))
    offset = np.clip((before - after) / (2 * np.maximum(np.maximum(before, after) - min_cost, 1e-6)), -1, 1)
    depths = (low + (best[0] + offset) * (plane_depths[1] - plane_depths[0])).astype(np.float32)
    is_distinct = min_cost < 0.75 * costs.mean(0)
    return cv2.medianBlur(push_pull_fill(depths, is_distinct), 5) if is_distinct.any() else np.zeros(size, np.float32)
