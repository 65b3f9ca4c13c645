"""3x3 homogeneous transforms. Points are (x, y), with pixel centers at integers."""

import numpy as np

from .geometry import Box, Size
from .opencv import cv2
from .types import Array


def get_box_center(box: Box) -> Array:
    return np.array([box.left + box.right - 1, box.top + box.bottom - 1]) / 2


def get_box_corners(box: Box) -> Array:
    """Return the [4, 2] float64 corners of `box`."""
    return np.array([[x, y] for x in (box.left, box.right) for y in (box.top, box.bottom)], float)


def create_pixel_grid(size: Size) -> Array:
    """Return the [H, W, 2] float32 coordinates of every pixel."""
    grid = np.empty((*size, 2), np.float32)
    x, y = (np.arange(length, dtype=np.float32) for length in size[::-1])
    grid[..., 0], grid[..., 1] = x, y[:, None]
    return grid


def get_crop_to_image_matrix(box: Box, size: Size) -> Array:
    """Return the transform from a crop of `box`, resized to `size`, to the whole image."""
    x, y = box.size.width / size.width, box.size.height / size.height
    return np.array([[x, 0, box.left + (x - 1) / 2], [0, y, box.top + (y - 1) / 2], [0, 0, 1]])


def get_resize_matrix(source_size: Size, target_size: Size) -> Array:
    """Return the transform from an image of `source_size` to its resized copy of `target_size`."""
    return get_crop_to_image_matrix(Box.from_size(target_size), source_size)


def transform_points(homography: Array, points: Array) -> Array:
    """Apply `homography` to [..., 2] `points`."""
    if points.size == 0:  # OpenCV would return None
        return points
    return cv2.perspectiveTransform(points.reshape(1, -1, 2), homography).reshape(points.shape)


def to_homogeneous(points: Array) -> Array:
    return np.concatenate([points, np.ones((*points.shape[:-1], 1))], -1)
