"""Change detection that tells an edit from the error that resynthesizing unchanged content leaves."""

import numpy as np

from ...core.arrays import compute_squared_norm, multiply_channels
from ...core.conversion import RGB_TO_OPPONENT
from ...core.filters import gaussian_blur
from ...core.morphology import dilate_mask, erode_mask, select_components_by_seed, sum_per_component
from ...core.opencv import cv2
from ...core.types import Array, BoolMask

# Fine and coarse: the blur's sigma in pixels, and the maximum resynthesis error per unit of local contrast.
DETECTION_SCALES = ((1.0, 0.5), (2.5, 0.25))
ERROR_FLOOR = 0.0085  # the resynthesis error on a flat area
CHANNEL_CROSSTALK = 0.75 * np.eye(3) + 0.25  # texture in one channel causes error in the others too
EDGE_LEVEL_FRACTION = 0.42  # a blurred change ends where it falls to this fraction of its local maximum
LOW_THRESHOLD, HIGH_THRESHOLD = 3.3, 6.0  # in units of the expected error
MIN_CONTRAST_DROP = 2.2  # an edge has vanished when its contrast falls by this factor
MIN_COMPONENT_SCORE = 150  # the score in excess of HIGH_THRESHOLD, summed over a group of components


def compute_channel_contrast(image: Array) -> Array:
    """Return the local mean absolute deviation of each channel of [H, W, 3] `image`."""
    return gaussian_blur(np.abs(image - gaussian_blur(image, 2)), 2)


def estimate_resynthesis_error(error: Array, contrast: Array, unchanged_mask: BoolMask, max_slope: float) -> Array:
    """Return the expected magnitude of [H, W, 3] `error`: linear in `contrast`, by medians in `unchanged_mask`."""
    errors, contrasts = (values[::3, ::3][unchanged_mask[::3, ::3]] for values in (error, contrast))
    if len(errors) < 16:
        return ERROR_FLOOR + max_slope / 2 * contrast
    errors, is_textured = np.abs(errors), contrasts[:, 0] >= np.quantile(contrasts[:, 0], 0.7)
    slope = np.clip(1.5 * np.median((errors / (contrasts + ERROR_FLOOR))[is_textured], 0), max_slope / 5, max_slope)
    intercept = ERROR_FLOOR + np.clip(np.median(1.5 * errors - slope * contrasts, 0), 0, ERROR_FLOOR)
    return (intercept + slope * contrast).astype(np.float32)


def compute_change_score(
    difference: Array, contrast: Array, unchanged_mask: BoolMask, sigma: float, max_slope: float
) -> Array:
    """Return [H, W] `difference`, blurred by `sigma`, in units of its expected error, and 0 on the blur's tails."""
    error = gaussian_blur(difference, sigma)
    energy = compute_squared_norm(error)
    is_inside_edge = energy >= EDGE_LEVEL_FRACTION**2 * dilate_mask(energy, round(2 * sigma))
    expected_error = estimate_resynthesis_error(error, contrast, unchanged_mask, max_slope)
    return np.sqrt(compute_squared_norm(error / expected_error)) * is_inside_edge


def apply_hysteresis_threshold(score: Array) -> BoolMask:
    """Return the components above `LOW_THRESHOLD` that reach `MIN_COMPONENT_SCORE`, alone or with their neighbors."""
    excess, min_score = np.maximum(score - HIGH_THRESHOLD, 0), min(MIN_COMPONENT_SCORE, score.size)
    candidates = sum_per_component(score > LOW_THRESHOLD, excess) > min_score / 8
    groups = dilate_mask(candidates, max(score.shape) // 100 + 1)
    return candidates & (sum_per_component(groups, excess * candidates) > min_score)


def add_vanished_edges(change_mask: BoolMask, difference: Array, old_contrast: Array, new_contrast: Array) -> BoolMask:
    """Grow `change_mask` along edges that lost their contrast, which would remain as a ghost of a removed object."""
    min_old_energy = compute_squared_norm(MIN_CONTRAST_DROP * new_contrast) + (ERROR_FLOOR / 2) ** 2
    has_vanished = compute_squared_norm(old_contrast) > min_old_energy
    seeds = change_mask | (has_vanished & dilate_mask(change_mask, max(change_mask.shape) // 100 + 1))
    is_different = compute_squared_norm(gaussian_blur(difference, 1)) > (2 * ERROR_FLOOR) ** 2
    return select_components_by_seed(seeds | (has_vanished & dilate_mask(is_different, 1)), seeds)


def close_and_fill_holes(change_mask: BoolMask) -> BoolMask:
    """Apply a morphological closing and fill small holes, where a new object happens to have the old color."""
    radius = max(round(max(change_mask.shape) / 130), 1)
    background = ~erode_mask(dilate_mask(change_mask, radius), radius)
    max_hole_area = max(min(0.01 * change_mask.size, 0.25 * change_mask.sum()), 1)
    return sum_per_component(background, background) < max_hole_area


def compute_normalized_residual(original: Array, result: Array, mask: BoolMask) -> float:
    """Return the 80th percentile of error over contrast in `mask`: about 1 after a VAE, and 4 after a restyle."""
    old, new = (compute_squared_norm(compute_channel_contrast(image))[mask] for image in (original, result))
    error = np.sqrt(compute_squared_norm(gaussian_blur(result - original, 1))[mask])
    return float(np.quantile(error / (ERROR_FLOOR + 0.3 * np.sqrt(np.minimum(old, new))), 0.8))


def detect_changes(original: Array, result: Array, unchanged_mask: BoolMask, search_mask: BoolMask) -> BoolMask:
    """Return the pixels of `search_mask` at which the aligned, color-corrected `result` differs from `original`.

    Both are [H, W, 3]. The expected error is calibrated on `unchanged_mask`, which need only be mostly unchanged.
    """
    original, result = cv2.transform(original, RGB_TO_OPPONENT), cv2.transform(result, RGB_TO_OPPONENT)
    difference = multiply_channels(result - original, (unchanged_mask | search_mask).astype(np.float32))
    contrasts = compute_channel_contrast(original), compute_channel_contrast(result)
    # Texture that only one of the images has is mostly a change, so it raises the expected error little.
    contrast = cv2.transform(0.85 * np.minimum(*contrasts) + 0.15 * np.maximum(*contrasts), CHANNEL_CROSSTALK)
    fine, coarse = (compute_change_score(difference, contrast, unchanged_mask, *scale) for scale in DETECTION_SCALES)
    change_mask = apply_hysteresis_threshold(np.maximum(fine, coarse) * search_mask)
    return close_and_fill_holes(add_vanished_edges(change_mask, difference, *contrasts)) & search_mask
