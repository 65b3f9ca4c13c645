"""The expected RMS color error of a layer at each pixel of the context window, on the scale of 0 to 1."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np

from ...core.arrays import compute_rms_difference, compute_squared_norm
from ...core.conversion import to_grayscale
from ...core.filters import gaussian_blur
from ...core.geometry import scale_size
from ...core.morphology import dilate_mask, erode_mask
from ...core.opencv import cv2
from ...core.push_pull import push_pull_fill
from ...core.resize import resize_image
from ...core.transforms import create_pixel_grid, transform_points
from ...core.types import Array, BoolMask
from ...photometric.seam_offset import compute_excess_error
from ...registration.context_window import ContextWindow
from .alignment import AlignedReference

MIN_RELIABLE_AGREEMENT = 0.1  # below it, a layer's low boundary error is partly chance
VOTE_WEIGHT = 1.0  # of a layer's distance from the median, against its own error
VOTE_TOLERANCE = 0.05  # RMS; a smaller distance from the median is exposure or parallax, not an occluder
ERROR_FLOOR = 0.03  # smaller errors do not rank one reference above another


def estimate_misalignment_error(layer: AlignedReference) -> Array:
    """Propagate `layer.flow_variance` to color through the image gradient, saturating at the local contrast."""
    gray = to_grayscale(layer.warped.rgb)
    dx, dy = (cv2.Sobel(gray, -1, order, 1 - order, scale=1 / 8) for order in (1, 0))
    variance = gaussian_blur(dx**2 + dy**2, 3) * layer.flow_variance
    max_variance = 2 * gaussian_blur((gray - gaussian_blur(gray, 4)) ** 2, 3)
    return np.sqrt(variance * max_variance / (variance + max_variance + 1e-9))


def estimate_occlusion_error(window: ContextWindow, layer: AlignedReference) -> Array:
    """Interpolate outlier errors at the boundary inwards by push-pull, across edges, since an occluder has its own."""
    overlap_mask = window.valid_mask & layer.warped.valid_mask
    error = gaussian_blur(compute_rms_difference(layer.warped.rgb, window.rgb) * overlap_mask, 1)
    return push_pull_fill(
        np.clip(3 * compute_excess_error(erode_mask(error, 1, square=True), overlap_mask), 0, 0.3),
        erode_mask(overlap_mask, 2, square=True),
        4,
    )


def estimate_single_view_error(window: ContextWindow, layer: AlignedReference, misalignment_error: Array) -> Array:
    """Return the error from `layer` and the target alone. Large flow is penalized, since it bends straight lines."""
    flow_magnitude = np.minimum(np.sqrt(gaussian_blur(compute_squared_norm(layer.flow), 3)), 10)
    error = (
        gaussian_blur(layer.boundary_error, 3)
        + estimate_occlusion_error(window, layer)
        + 0.2 * misalignment_error
        + 0.003 * (1 + flow_magnitude)
    )
    return error * max(1, MIN_RELIABLE_AGREEMENT / layer.agreement) ** 0.5


def find_best_layers(layers: Sequence[AlignedReference], errors: Sequence[Array]) -> list[BoolMask]:
    """Return where each layer is the best of its reference, which is compared with others through that one only."""
    return [
        layer.warped.valid_mask
        & (error <= np.min([errors[k] for k, sibling in enumerate(layers) if sibling.reference is layer.reference], 0))
        for layer, error in zip(layers, errors, strict=True)
    ]


def cross_check_errors(layers: Sequence[AlignedReference], errors: Sequence[Array], fallback: Array) -> Array:
    """Update each layer's error by photo-consistency with the other references, with inverse-variance weights.

    This detects an occluder that lies entirely inside the region. The most consistent other reference decides.
    If only two references disagree, the one further from `fallback`, the smooth fill, gets the larger penalty.
    """
    updated_errors, variances = np.full(np.shape(errors), np.inf, np.float32), np.square(errors) + ERROR_FLOOR**2
    penalties = [2 / 3 + gaussian_blur(compute_rms_difference(layer.warped.rgb, fallback), 6) / 0.3 for layer in layers]
    is_best_layer = find_best_layers(layers, errors)
    for (i, layer), (j, other_layer) in permutations(enumerate(layers), 2):
        if other_layer.reference is not layer.reference and other_layer.agreement > layer.agreement / 4:
            difference = gaussian_blur(compute_rms_difference(layer.warped.rgb, other_layer.warped.rgb), 4)
            weight = variances[i] / (variances[i] + variances[j]) / 2
            updated_error = errors[i] + (difference * penalties[i] - errors[i]) * weight
            np.minimum(updated_errors[i], updated_error, out=updated_errors[i], where=is_best_layer[j])
    return np.where(np.isinf(updated_errors), errors, updated_errors)


def compute_vote_errors(layers: Sequence[AlignedReference], errors: Sequence[Array]) -> Array:
    """Return each layer's distance from the references' median color, where at least three show the pixel."""
    colors, votes = np.array([layer.warped.rgb for layer in layers]), np.array(find_best_layers(layers, errors))
    if (vote_count := votes.sum(0)).max() < 3:
        return np.zeros(votes.shape, np.float32)
    ordered = np.sort(np.where(votes[..., None], colors, np.inf), 0)
    middle_indices = np.maximum([vote_count - 1, vote_count], 0)[..., None] // 2
    median = np.take_along_axis(ordered, middle_indices.clip(max=len(layers) - 1), 0).mean(0).clip(0, 1)
    distances = [
        np.maximum(compute_rms_difference(rgb, median) - VOTE_TOLERANCE, 0) * (vote_count > 2) for rgb in colors
    ]
    # The opening spares a thin near object, such as a handrail, which parallax puts elsewhere in each reference.
    return VOTE_WEIGHT * np.array([dilate_mask(erode_mask(distance, 2), 3) for distance in distances], np.float32)


def measure_magnification(window: ContextWindow, layer: AlignedReference) -> Array:
    """Return how many target pixels one reference pixel covers, in the direction in which it is stretched most."""
    size = scale_size(window.size, 1 / 8)
    points = resize_image(transform_points(layer.homography, create_pixel_grid(window.size) + layer.flow), size)
    steps = np.divide(window.box.size, size).tolist()
    (a, b), (c, d) = (np.gradient(points[..., axis], *steps) for axis in (1, 0))
    min_scale = np.abs(np.hypot(a + d, c - b) - np.hypot(a - d, c + b)) / 2  # the smaller singular value
    return resize_image(1 / np.maximum(min_scale, 0.1), window.size)
