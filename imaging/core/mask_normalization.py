"""Telling brush strokes of any opacity, which count in full, from gradual fades, which are kept."""

import numpy as np

from .morphology import apply_morphology, label_components
from .opencv import cv2
from .progress import check_cancellation
from .types import Array

MASK_THRESHOLD = 2.5 / 255  # compression and resizing leave up to this value on black
MIN_EDGE_GRADIENT = 0.2  # a mask that changes by this much within 5 pixels has an edge there, not a fade
FLATNESS_TOLERANCE = 6 / 255  # between pixels 2 apart; allows for noise
SPIKE_RADII = 2, 7  # 8-bit levels: of a histogram spike, and of the window with which it is compared
MIN_STROKE_OPACITY = 0.08  # of its component's peak value
MIN_STROKE_AREA = 64  # flat pixels
MIN_RELATIVE_OPACITY = 0.2  # of the peak value


def has_partial_values(mask: Array) -> bool:
    return bool(np.count_nonzero(mask > 0) > np.count_nonzero(mask >= 1))


def normalize_mask(mask: Array) -> Array:
    """Scale each connected component of [H, W] `mask` so that a flat stroke of any opacity is 1, and return a copy."""
    mask = np.minimum(mask, 1) * (mask > MASK_THRESHOLD)
    if not has_partial_values(mask):
        return mask
    labels = label_components(is_nonzero := mask > 0)
    check_cancellation()
    peaks = np.zeros(labels.max() + 1, np.float32)
    np.maximum.at(peaks, labels[is_nonzero], mask[is_nonzero])
    check_cancellation()
    # A faint component that is not flat is a segmenter's uncertainty, and stays faint.
    levels = np.where(peaks > MIN_RELATIVE_OPACITY * peaks.max(), peaks, peaks.max())
    np.minimum.at(levels, *find_flat_strokes(mask, labels, peaks))
    is_partial = is_nonzero & (mask < 1)
    # The factor of 0.9 saturates a stroke that is not exactly flat.
    mask[is_partial] = np.minimum(mask[is_partial] / (0.9 * levels[labels[is_partial]]), 1)
    return mask


def find_flat_strokes(mask: Array, labels: Array, peaks: Array) -> tuple[Array, Array]:
    """Return the component label and the level of each plateau in [H, W] `mask`. `peaks` is indexed by label.

    A plateau is a spike in the histogram of locally flat values. A wide fade is also locally flat, but has about as
    many such pixels at the neighboring levels.
    """
    values = mask[:-2, :-2]
    is_flat = (values > 0) & (values < 1)
    for neighbors in (mask[2:, :-2], mask[:-2, 2:]):
        is_flat[is_flat] = np.abs(values[is_flat] - neighbors[is_flat]) < FLATNESS_TOLERANCE
    flat_keys = labels[:-2, :-2][is_flat].astype(np.int64) * 512 + np.rint(255 * values[is_flat]).astype(np.int64)
    keys, counts = np.unique(flat_keys, return_counts=True)
    totals = np.r_[0, counts.cumsum()]
    spike_counts, window_counts = (
        totals[np.searchsorted(keys, keys + radius + 1)] - totals[np.searchsorted(keys, keys - radius)]
        for radius in SPIKE_RADII
    )
    key_labels, levels = keys // 512, keys % 512 / 255
    is_stroke = spike_counts > 2 * (window_counts - spike_counts) + MIN_STROKE_AREA
    is_stroke &= (counts > 0.1 * spike_counts) & (levels > MIN_STROKE_OPACITY * peaks[key_labels])
    return key_labels[is_stroke], levels[is_stroke]


def harden_steep_edges(mask: Array) -> Array:
    """Set antialiased edges and thin lines of `mask`, found by the morphological gradient, to 1 in place."""
    if has_partial_values(mask):
        is_steep = apply_morphology(cv2.MORPH_GRADIENT, mask, 2, square=True) > MIN_EDGE_GRADIENT
        np.copyto(mask, 1, where=is_steep & (mask > MIN_EDGE_GRADIENT / 2))
    return mask
