"""Affine transforms, as 3x3 matrices from an original to a result, fitted to point correspondences."""

import math

import numpy as np

from ..core.filters import normalize_local_contrast
from ..core.geometry import Box, Size, get_size
from ..core.masked_image import MaskedImage
from ..core.opencv import cv2
from ..core.transforms import get_box_corners, transform_points
from ..core.types import Array, BoolMask
from ..core.warp import warp_affine
from .features import detect_sift_features, match_features

FEATURE_RESOLUTION = 400
MIN_INLIERS = 10
MAX_DRIFT_FRACTION = 0.06  # of the longer side: the largest unrequested displacement by an editing model
MAX_ANISOTROPY = 2


def fit_affine(source_points: Array, target_points: Array, size: Size, tolerance: float) -> tuple[Array, bool] | None:
    """Fit a transform by RANSAC at `tolerance` pixels, and return it with whether its inliers span an image of `size`.

    If they do not, the fit is a similarity, since a shear fitted to one corner extrapolates badly to the others.
    """
    if len(source_points) < MIN_INLIERS:
        return None
    source_points, target_points = np.ascontiguousarray(source_points), np.ascontiguousarray(target_points)
    matrix, inliers = cv2.estimateAffine2D(source_points, target_points, ransacReprojThreshold=tolerance)
    if matrix is None or inliers.sum() < MIN_INLIERS:
        return None
    is_global = cv2.contourArea(cv2.convexHull(target_points[inliers.ravel() > 0])) > 0.25 * math.prod(size)
    if not is_global:
        matrix = cv2.estimateAffinePartial2D(source_points, target_points, ransacReprojThreshold=tolerance)[0]
    max_scale, min_scale = np.linalg.svd(matrix[:, :2], compute_uv=False)
    if np.linalg.det(matrix[:, :2]) <= 0 or max_scale > MAX_ANISOTROPY * min_scale:
        return None
    return np.r_[matrix, [[0, 0, 1]]], is_global


def refine_affine_lucas_kanade(original: Array, result: Array, transform: Array, valid_mask: BoolMask) -> Array:
    """Refine `transform` by pyramidal Lucas-Kanade tracking of the Shi-Tomasi corners inside `valid_mask`."""
    size, fixed = get_size(original), normalize_local_contrast(original)
    corners = cv2.goodFeaturesToTrack(fixed, 400, 0.05, max(size) / 40, mask=valid_mask.view(np.uint8), blockSize=5)
    if corners is None:
        return transform
    for max_level, tolerance in ((3, 1.0), (0, 0.5)):
        moving = normalize_local_contrast(warp_affine(result, transform, size))
        tracked, status, _ = cv2.calcOpticalFlowPyrLK(
            fixed, moving, corners, corners.copy(), winSize=(15, 15), maxLevel=max_level
        )
        if (fit := fit_affine(corners[status > 0], tracked[status > 0], size, tolerance)) is None:
            break
        update, is_global = fit
        if not is_global and compute_corner_displacement(update, size) > MAX_DRIFT_FRACTION * max(size):
            break  # the edit moved one object
        transform = transform @ update
    return transform


def estimate_affine_from_features(original: Array, result: Array) -> Array | None:
    """Fit a transform to SIFT matches, which need no initial estimate and so find any crop."""
    features = [detect_sift_features(MaskedImage(image), FEATURE_RESOLUTION) for image in (original, result)]
    fit = fit_affine(*match_features(features[0], features[1]), get_size(result), 2)
    return fit[0] if fit and fit[1] else None


def compute_corner_displacement(transform: Array, size: Size) -> float:
    """Return the largest distance, in pixels, by which `transform` moves a corner of an image of `size`."""
    corners = get_box_corners(Box.from_size(size))
    return float(np.linalg.norm(transform_points(transform, corners) - corners, axis=1).max())
