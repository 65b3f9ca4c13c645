"""Choosing one layer for each pixel along seams where the layers agree, and the confidence of the result."""

from collections.abc import Sequence

import numpy as np

from ...core.arrays import compute_rms_difference
from ...core.compositing import compute_inverse_error_weights
from ...core.filters import gaussian_blur
from ...core.geometry import scale_size
from ...core.graph_cut import choose_layers
from ...core.morphology import dilate_mask, erode_mask
from ...core.push_pull import push_pull_fill
from ...core.resize import resize_image, resize_mask_any
from ...core.types import Array, BoolMask
from ...registration.context_window import ContextWindow
from .alignment import AlignedReference
from .occluders import find_occluders
from .uncertainty import (
    compute_vote_errors,
    cross_check_errors,
    estimate_misalignment_error,
    estimate_single_view_error,
    measure_magnification,
)

MAX_EXPECTED_ERROR = 0.06  # RMS on the scale of 0 to 1, for a pixel to be confident
MAX_MAGNIFICATION = 2.5  # of a reference in any direction, likewise
MAGNIFICATION_ERROR = 0.01  # per doubling, so that the sharper of two references is chosen
AGREEMENT_EXPONENT = 0.5  # a layer that matches less of the whole boundary is also less accurate inside the region
UNUSABLE_COST = 2.0
GRAPH_SCALE = 1 / 4  # of the window
SEAM_WEIGHT = 0.25  # of the color difference along a seam, against the expected error of an area
MIN_GRAPH_WEIGHT = 0.4  # of the boundary weight, for a pixel outside the region to take part in the cut
NARROW_FEATHER_SIGMA = 1.5  # window pixels
WIDE_FEATHER_SIGMA = 10
MAX_BLENDED_DIFFERENCE = 0.04  # RMS
MIN_RELATIVE_WEIGHT = 0.03  # each layer with a weight costs a warp
MIN_GAP_RADIUS = 4  # window pixels; a thinner area of high error is not worth two more seams
# Synthesis takes over where a layer's error exceeds this floor plus this multiple of the context's contrast.
SYNTHESIS_ERROR = 0.15
SYNTHESIS_CONTRAST_FACTOR = 2.5


def blend_maps(weights: Array, maps: Array) -> Array:
    return np.einsum("nhw,nhw...->hw...", weights, maps)


def cut_seams(window: ContextWindow, colors: Array, costs: Array) -> Array:
    """Return [layers, H, W] blend weights that minimize `costs` and the visibility of seams between `colors`."""
    is_usable = costs < UNUSABLE_COST
    if len(colors) == 1:
        return is_usable.astype(np.float32)
    size = scale_size(window.size, GRAPH_SCALE)
    graph_colors, graph_costs = (np.stack([resize_image(values, size) for values in maps]) for maps in (colors, costs))
    graph_mask = resize_mask_any(window.boundary_weight + ~window.valid_mask > MIN_GRAPH_WEIGHT, size)
    labels = choose_layers(SEAM_WEIGHT * graph_colors, graph_costs, graph_mask)
    labels = np.where(graph_mask, labels, graph_costs.argmin(0))

    def feather_labels(sigma: float) -> Array:
        maps = [gaussian_blur(labels == index, sigma * GRAPH_SCALE) for index in range(len(colors))]
        return np.array([resize_image(values, window.size) for values in maps])

    # A seam is narrow where the layers differ, or it would show both, and wide where only their exposure does.
    weights = feather_labels(NARROW_FEATHER_SIGMA)
    composite = blend_maps(weights, colors)
    differences = np.array([gaussian_blur(compute_rms_difference(rgb, composite) ** 2, 2) for rgb in colors])
    weights += 4 * feather_labels(WIDE_FEATHER_SIGMA) * np.exp(-differences / MAX_BLENDED_DIFFERENCE**2)
    weights = (weights + 1e-4 / costs) * is_usable
    weights *= weights >= MIN_RELATIVE_WEIGHT * weights.max(0)
    return weights / (weights.sum(0) + 1e-12)


def fuse_references(window: ContextWindow, layers: Sequence[AlignedReference]) -> tuple[Array, BoolMask]:
    """Return [layers, H, W] blend weights, and the [H, W] mask of confident pixels.

    The weights sum to 1, or to 0 where no layer is expected to be better than patch synthesis.
    """
    smooth_fill = push_pull_fill(window.rgb, window.valid_mask, 4)
    misalignment_errors = np.array([estimate_misalignment_error(layer) for layer in layers])
    magnifications = np.array([measure_magnification(window, layer) for layer in layers])
    is_usable = np.array([layer.warped.valid_mask & ~find_occluders(window, layer.warped) for layer in layers])
    errors = [estimate_single_view_error(window, *pair) for pair in zip(layers, misalignment_errors, strict=True)]
    checked_errors = cross_check_errors(layers, errors, smooth_fill)
    vote_errors = compute_vote_errors(layers, errors)
    costs = checked_errors + vote_errors + MAGNIFICATION_ERROR * np.log2(np.maximum(magnifications, 1))
    agreements = np.array([layer.agreement for layer in layers], np.float32)[:, None, None]
    costs *= (agreements.max() / agreements) ** AGREEMENT_EXPONENT
    costs, colors = (
        np.where(is_usable, np.minimum(costs, UNUSABLE_COST / 2), UNUSABLE_COST),
        np.array([layer.warped.rgb for layer in layers]),
    )
    weights = cut_seams(window, colors, costs)

    error = blend_maps(weights, checked_errors)
    detail = push_pull_fill(compute_rms_difference(window.rgb, gaussian_blur(smooth_fill, 6)), window.valid_mask, 4)
    is_poor = error > SYNTHESIS_CONTRAST_FACTOR * gaussian_blur(detail, 6) + SYNTHESIS_ERROR
    is_supplied = is_usable.any(0) & ~dilate_mask(erode_mask(is_poor, MIN_GAP_RADIUS), MIN_GAP_RADIUS)

    fused = blend_maps(weights, colors)
    differences = np.array([compute_rms_difference(rgb, fused) for rgb in colors])
    deviation = blend_maps(compute_inverse_error_weights(costs), differences)
    contrast = gaussian_blur(compute_rms_difference(fused, gaussian_blur(fused, 4)), 3)
    unmatched = contrast * max(1 - max(layer.agreement for layer in layers), 0)
    # The coefficients are a rounded maximum-likelihood fit to the true errors of fills of real photos.
    expected = 0.5 * error + 0.65 * deviation + 0.45 * blend_maps(weights, misalignment_errors) + 0.6 * unmatched
    is_accurate = gaussian_blur(np.minimum(expected, 3 * MAX_EXPECTED_ERROR), 5) < MAX_EXPECTED_ERROR
    is_sharp = blend_maps(weights, magnifications) < MAX_MAGNIFICATION
    return weights * is_supplied, is_supplied & is_accurate & is_sharp
