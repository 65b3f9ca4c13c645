"""Finding an object that only the reference has, such as a passer-by, where the region's boundary cuts it."""

import numpy as np

from ...core.arrays import compute_rms_difference
from ...core.masked_image import MaskedArray
from ...core.morphology import dilate_mask, erode_mask, select_components_by_seed, sum_per_component
from ...core.push_pull import push_pull_fill
from ...core.types import Array, BoolMask
from ...photometric.seam_offset import compute_excess_error
from ...registration.context_window import ContextWindow

MIN_EXCESS_ERROR = 0.06  # outside the region, for a pixel to be part of an occluder
BIN_COUNT = 8  # per channel
SEED_COLOR_WEIGHT = 0.2  # the prior odds of the occluder against the background
RARE_COLOR_PROBABILITY = 0.008  # of a bin
MAX_REGION_FRACTION = 0.4  # a larger component has leaked into the background
MARGIN = 5  # window pixels; covers the occluder's soft outline


def quantize_colors(rgb: Array) -> Array:
    """Return the [H, W] histogram bin of each pixel."""
    levels = np.clip(rgb * BIN_COUNT, 0, BIN_COUNT - 1).astype(np.intp)
    return levels @ BIN_COUNT ** np.arange(3)


def compute_histogram(bins: Array) -> Array:
    return np.bincount(bins, minlength=BIN_COUNT**3) / max(len(bins), 1)


def find_occluder_seeds(window: ContextWindow, warped: MaskedArray) -> BoolMask:
    """Return the blobs on the region's boundary where the images differ, and it is `warped` that stands out."""
    overlap_mask = window.valid_mask & warped.valid_mask
    excess = compute_excess_error(compute_rms_difference(warped.rgb, window.rgb), overlap_mask)
    seeds = dilate_mask(erode_mask(overlap_mask & (excess > MIN_EXCESS_ERROR), 2), 2) & overlap_mask
    if not (seeds := select_components_by_seed(seeds, dilate_mask(~window.valid_mask, 2))).any():
        return seeds
    background = push_pull_fill(window.rgb, overlap_mask & ~dilate_mask(seeds, 3), 4)
    salience = compute_rms_difference(warped.rgb, background) - 2 * compute_rms_difference(window.rgb, background)
    return seeds & (sum_per_component(seeds, salience) > 0)


def find_occluders(window: ContextWindow, warped: MaskedArray) -> BoolMask:
    """Return the occluders in the aligned reference `warped`: their seeds, grown inwards over colors that suit them.

    A color suits an occluder if it is common in the seeds, or rare in the target. In a colorful scene the second rule
    leaks into the background, and then only the first applies.
    """
    if not (seeds := find_occluder_seeds(window, warped)).any():
        return seeds
    bins, hole_mask = quantize_colors(warped.rgb), ~window.valid_mask
    foreground = SEED_COLOR_WEIGHT * compute_histogram(bins[seeds])
    background = compute_histogram(quantize_colors(window.rgb)[window.valid_mask])
    occluders = np.zeros_like(seeds)
    for rare_probability in (RARE_COLOR_PROBABILITY, 0):
        is_foreign = (foreground + rare_probability > background)[bins] & hole_mask
        # A closing joins the occluder's parts, and an opening then cuts the thin lines of the background that touch it.
        is_foreign = dilate_mask(erode_mask(dilate_mask(is_foreign | seeds, 1), 3), 2)
        grown = select_components_by_seed(is_foreign, seeds)
        occluders |= grown & (sum_per_component(grown, hole_mask) < MAX_REGION_FRACTION * np.count_nonzero(hole_mask))
    return dilate_mask(occluders, MARGIN)
