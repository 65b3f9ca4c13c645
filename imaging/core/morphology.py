"""Mathematical morphology, distance transforms and connected components."""

import numpy as np

from .opencv import cv2
from .types import Array, BoolMask


def apply_morphology(operation: int, values: Array, radius: int, square: bool) -> Array:
    """Apply a `cv2.MORPH_*` `operation` with a disk, or a `square`, of `radius` pixels. Booleans stay boolean."""
    kernel = cv2.getStructuringElement(cv2.MORPH_RECT if square else cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
    source = values.view(np.uint8) if values.dtype == bool else values
    return cv2.morphologyEx(source, operation, kernel).view(values.dtype)


def dilate_mask(mask: Array, radius: int, *, square: bool = False) -> Array:
    return apply_morphology(cv2.MORPH_DILATE, mask, radius, square)


def erode_mask(mask: Array, radius: int, *, square: bool = False) -> Array:
    """Erode `mask` by `radius` pixels. The image's border does not erode it."""
    return apply_morphology(cv2.MORPH_ERODE, mask, radius, square)


def compute_distance_transform(mask: BoolMask) -> Array:
    """Return each pixel's distance to the nearest true pixel of `mask`, by a 3x3 chamfer approximation."""
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3)


def label_components(mask: BoolMask, connectivity: int = 8) -> Array:
    """Return [H, W] connected-component labels, from 1 upwards, and 0 outside `mask`."""
    return cv2.connectedComponents(mask.view(np.uint8), connectivity=connectivity)[1]


def sum_per_component(mask: BoolMask, values: Array) -> Array:
    """Return, for each pixel of `mask`, the sum of [H, W] `values` over its 4-connected component, and 0 elsewhere."""
    labels = label_components(mask, 4).astype(np.intp)
    return np.bincount(labels.ravel(), (values * mask).ravel())[labels]


def select_components_by_seed(mask: BoolMask, seeds: BoolMask, connectivity: int = 4) -> BoolMask:
    """Return the connected components of `mask` that contain a pixel of `seeds` (binary reconstruction)."""
    labels = label_components(mask, connectivity)
    return (np.bincount(labels[seeds & mask], minlength=int(labels.max()) + 1) > 0)[labels]
