"""Detecting objects that a model added around a subject, which are not a change of illumination."""

import numpy as np

from ...core.arrays import compute_squared_norm, sum_channels
from ...core.morphology import dilate_mask, erode_mask, sum_per_component
from ...core.types import Array, BoolMask
from .log_domain import LOG_OFFSET, apply_masked_tent_blur, compute_log_chromaticity, to_log_rgb

MAX_LOG_CHROMA, MAX_LOG_BRIGHTENING = 0.2, 0.4  # of a shadow
CHROMA_PER_SHADOW_DEPTH = 0.15  # additional log chroma per unit of log darkening, since the sky still lights a shadow
MIN_HUE_COSINE = 0.8  # the cosine similarity between the log chromaticities of a reflection and of the subject
FRINGE_WIDTH = 2  # pixels by which a model's copy of the subject may extend beyond the real one
COLOR_SAMPLE_COUNT = 32


def compute_chroma_change(old_log_rgb: Array, new_log_rgb: Array) -> Array:
    """Return the [H, W] log chromaticity distance from the new colors to the old ones scaled to the same intensity."""
    old, new = np.exp(old_log_rgb) - LOG_OFFSET, np.exp(new_log_rgb) - LOG_OFFSET
    scaled = old * ((sum_channels(new) + LOG_OFFSET) / (sum_channels(old) + LOG_OFFSET))[..., None]
    # A larger offset, since a saturated background has channels that are too dark for a shadow to attenuate.
    log_ratio = to_log_rgb(new + 3 * LOG_OFFSET) - to_log_rgb(scaled + 3 * LOG_OFFSET)
    return np.sqrt(compute_squared_norm(compute_log_chromaticity(log_ratio)))


def matches_subject_colors(change: Array, is_chromatic: BoolMask, background: Array, subject_colors: Array) -> BoolMask:
    """Whether each of [N, 3] `change` moves `background` towards any of [M, 3] `subject_colors`. All are log RGB.

    A change is compared by hue where `is_chromatic`, and otherwise by intensity.
    """
    directions = subject_colors - background[:, None]
    hue, subject_hues = compute_log_chromaticity(change)[:, None], compute_log_chromaticity(directions)
    norms = np.sqrt(compute_squared_norm(hue) * compute_squared_norm(subject_hues))
    has_same_hue = sum_channels(hue * subject_hues) > MIN_HUE_COSINE * norms
    return np.where(is_chromatic, has_same_hue.any(1), (sum_channels(directions) > 0).any(1))


def compute_reflection_area(subject_mask: BoolMask, subject_length: float) -> BoolMask:
    """Return `subject_mask` swept downwards by a cumulative OR, and dilated: where a floor can reflect it."""
    return dilate_mask(np.logical_or.accumulate(subject_mask), round(subject_length / 24) + 1)


def detect_hallucinated_objects(
    log_canvas: Array, change: Array, subject_mask: BoolMask, subject_length: float
) -> BoolMask:
    """Return where the [H, W, 3] log RGB `change` has the color of neither a shadow nor the subject's reflection."""
    background, change = (
        apply_masked_tent_blur(image, ~subject_mask, subject_length / 96) for image in (log_canvas, change)
    )
    brightening = sum_channels(change) / 3
    max_chroma = MAX_LOG_CHROMA + CHROMA_PER_SHADOW_DEPTH * np.maximum(-brightening, 0)
    is_chromatic = compute_chroma_change(background, background + change) > max_chroma
    outliers = ~subject_mask & (is_chromatic | (brightening > MAX_LOG_BRIGHTENING))
    fringe = outliers & dilate_mask(subject_mask, FRINGE_WIDTH)

    below, is_reflection = outliers & compute_reflection_area(subject_mask, subject_length), np.zeros_like(outliers)
    mean_background = apply_masked_tent_blur(log_canvas, ~subject_mask, subject_length / 4)
    colors = log_canvas[subject_mask][:: 1 + subject_mask.sum() // COLOR_SAMPLE_COUNT]
    is_reflection[below] = matches_subject_colors(change[below], is_chromatic[below], mean_background[below], colors)
    outliers &= sum_per_component(outliers, is_reflection) < sum_per_component(outliers, outliers) / 2  # majority vote
    # The erosion removes the speckles of any color that resynthesized texture leaves.
    margin = round(subject_length / 24) + 1
    return dilate_mask(erode_mask(outliers, margin // 2), 2 * margin) | fringe
