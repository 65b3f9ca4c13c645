"""The slight global color drift of an editing model, told apart from a color change that was asked for.

Unlike `color_transform`, which matches exposures of any size, this fit starts from the identity and stays near it.
"""

import numpy as np

from ..core.arrays import compute_squared_norm
from ..core.conversion import RGB_TO_OPPONENT
from ..core.filters import gaussian_blur
from ..core.morphology import apply_morphology, compute_distance_transform
from ..core.opencv import cv2
from ..core.types import Array, BoolMask

MAX_SAMPLE_COUNT = 6000
BLUR_SIGMA = 1.5  # pixels; suppresses resynthesized texture
MAX_CORRECTION_RMS = 0.06  # a larger change is part of the edit
MIN_GRADE_RMS = 0.04  # the same limit, for a result with no other change
MIN_REGRADE_FACTORS = (1.12, 1.35)  # of contrast and of saturation
RIDGE_WEIGHT = 3e-4
OUTLIER_THRESHOLD = 0.13  # an RMS difference that no drift explains
OUTLIER_MARGIN_DIVISOR = 14  # the margin around such a difference is the longer side divided by this
MIN_INLIER_FRACTION = 0.1
ANNEALING_SCHEDULE = (0.16, 1000), (0.12, 100), (0.09, 10), (0.07, 3), (0.05, 1), (0.04, 1), (0.04, 1)


def exclude_edited_areas(difference: Array, valid_mask: BoolMask) -> BoolMask:
    """Remove large values of `difference`, and a margin around them, from `valid_mask`, if enough of it remains.

    The shadows on a recolored object hardly change, and on a plain backdrop would alone decide the dark tones.
    """
    is_outlier = compute_squared_norm(difference) > 3 * OUTLIER_THRESHOLD**2
    distance = compute_distance_transform(apply_morphology(cv2.MORPH_OPEN, is_outlier, 3, square=True))
    inliers = valid_mask & (distance > max(valid_mask.shape) / OUTLIER_MARGIN_DIVISOR)
    return inliers if inliers.sum() > MIN_INLIER_FRACTION * valid_mask.sum() else valid_mask


def fit_color_correction(original: Array, result: Array, valid_mask: BoolMask) -> Array | None:
    """Fit a [7, 3] quadratic correction from the aligned `result` to `original`, or return None if it is too large.

    The fit is ridge regression with Tukey biweights under graduated non-convexity: each (threshold, ridge factor) of
    `ANNEALING_SCHEDULE` is tighter, so that a large edit cannot be taken for the unchanged part.
    """
    original, result = gaussian_blur(original, BLUR_SIGMA), gaussian_blur(result, BLUR_SIGMA)
    interior = compute_distance_transform(~valid_mask) > 3 * BLUR_SIGMA
    indices = np.flatnonzero(exclude_edited_areas(original - result, interior))
    indices = indices[np.linspace(0, len(indices) - 1, min(len(indices), MAX_SAMPLE_COUNT)).astype(int)]
    if len(indices) < 16:
        return None
    y, x = (image.reshape(-1, 3)[indices].astype(np.float64) for image in (original, result))
    # The squares model a change of gamma.
    features, differences, correction = np.c_[x - 0.5, (x - 0.5) ** 2, np.ones(len(x))], y - x, np.zeros((7, 3))
    for threshold, ridge_factor in ANNEALING_SCHEDULE:
        weights = np.maximum(1 - compute_squared_norm(differences - features @ correction) / (3 * threshold**2), 0) ** 2
        if weights.mean() < 0.03:
            return None
        weighted, ridge = features.T * (weights / weights.sum()), np.diag([RIDGE_WEIGHT * ridge_factor] * 6 + [0])
        correction = np.linalg.solve(weighted @ features + ridge, weighted @ differences)
    rms = np.sqrt(np.average(compute_squared_norm(features @ correction), weights=weights) / 3)
    return correction if rms < MAX_CORRECTION_RMS else None


def apply_color_correction(rgb: Array, correction: Array) -> Array:
    """Apply the [7, 3] `correction` of `fit_color_correction` to [H, W, 3] `rgb`."""
    centered = rgb - np.float32(0.5)
    linear = cv2.transform(centered, np.c_[np.eye(3) + correction[:3].T, correction[6] + 0.5])
    return linear + cv2.transform(centered * centered, correction[3:6].T)


def measure_contrast_and_saturation(rgb: Array, mask: BoolMask) -> Array:
    """Return the standard deviations of luminance and of chrominance inside `mask`, each with a small floor."""
    values = gaussian_blur(rgb, 2.5)[::4, ::4][mask[::4, ::4]] @ RGB_TO_OPPONENT.T
    luminance, chrominance = np.hsplit(values - values.mean(0), [1])
    # A color cast adds chrominance in proportion to luminance, which is regressed out.
    chrominance = chrominance - luminance @ np.linalg.lstsq(luminance, chrominance)[0]
    return np.array([luminance.std() + 0.08, chrominance.std() + 0.005])


def has_contrast_or_saturation_change(original: Array, result: Array, mask: BoolMask) -> bool:
    """Whether either differs inside `mask` by more than `MIN_REGRADE_FACTORS`, as in a black-and-white copy."""
    if mask[::4, ::4].sum() < 16:
        return False
    ratios = measure_contrast_and_saturation(result, mask) / measure_contrast_and_saturation(original, mask)
    return bool((np.abs(np.log(ratios)) > np.log(MIN_REGRADE_FACTORS)).any())


def has_mean_color_shift(original: Array, result: Array, mask: BoolMask) -> bool:
    """Whether the mean color inside `mask` moved by more than `MIN_GRADE_RMS`, as "warmer" or "brighter" moves it."""
    return bool(np.sqrt(np.square((result - original)[mask].mean(0)).mean()) > MIN_GRADE_RMS)
