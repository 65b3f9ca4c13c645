"""Recoloring an object of the original inside its own outline, which a model's new color overshoots or misses."""

import numpy as np

from ...core.arrays import (
    apply_linear_ramp,
    compute_squared_norm,
    multiply_channels,
    sum_channels,
)
from ...core.compositing import alpha_blend
from ...core.conversion import to_rgb_array, to_uint8
from ...core.filters import apply_normalized_convolution
from ...core.geometry import Box, get_size, limit_area
from ...core.masks import find_bounding_box
from ...core.morphology import dilate_mask, erode_mask, sum_per_component
from ...core.opencv import cv2
from ...core.push_pull import push_pull_fill
from ...core.resize import resize_image, resize_mask_any
from ...core.types import Array, BoolMask
from ...core.warp import upsample_box
from ...registration.aligned_pair import COMPARISON_RESOLUTION, AlignedPair
from .edit_mask import EditMask

CLUSTER_COUNT, MAX_SAMPLE_COUNT = 12, 4000
HIGH_THRESHOLD, LOW_THRESHOLD = 0.7, 0.5  # fractions of the change's full strength
SEARCH_RADIUS_FRACTION = 1 / 12  # of the longer side: how far an object may extend beyond the detected change
MIN_EXPLAINED_FRACTION = 0.5  # of the pixels above HIGH_THRESHOLD, which must lie on the object
MAX_BOUNDARY_STEP = 0.9  # a change that ends more sharply than this at the outline is more exact than GrabCut
LIGHTNESS_OFFSET = 0.05  # so that black can take a color
MIN_COLOR_CONTRAST = 0.1  # foreground and background colors closer than this do not determine alpha


def compute_lightness(rgb: Array) -> Array:
    """Return [H, W] HSL lightness, which preserves both the shading and the highlights of a saturated color."""
    return cv2.cvtColor(np.clip(rgb, 0, 1), cv2.COLOR_RGB2HLS)[..., 1] + np.float32(LIGHTNESS_OFFSET)


def find_padded_box(mask: BoolMask) -> Box:
    """Return the bounding box of nonempty `mask`, with a margin of one pixel for interpolation."""
    box = find_bounding_box(mask)
    assert box is not None
    return box.expand(1, get_size(mask))


def average_by_color_cluster(original: Array, strength: Array, search_mask: BoolMask) -> Array:
    """Return the mean `strength` of each pixel's k-means color cluster in `search_mask`, which dilutes color spill."""
    colors = original[search_mask]
    samples = np.ascontiguousarray(colors[:: len(colors) // MAX_SAMPLE_COUNT + 1])
    criteria = (cv2.TERM_CRITERIA_MAX_ITER, 10, 0)
    centers = cv2.kmeans(samples, min(CLUSTER_COUNT, len(samples)), np.empty(0), criteria, 1, cv2.KMEANS_PP_CENTERS)[2]
    labels = (compute_squared_norm(centers) - 2 * colors @ centers.T).argmin(1)
    means = np.zeros_like(strength)
    means[search_mask] = (np.bincount(labels, strength[search_mask]) / np.maximum(np.bincount(labels), 1))[labels]
    return means


def segment_with_grabcut(original: Array, strength: Array, search_mask: BoolMask) -> BoolMask:
    """Segment `original` by GrabCut (Rother et al., 2004), initialized from the color clusters that changed most."""
    cv2.setRNGSeed(0)
    cluster_strength = average_by_color_cluster(original, strength, search_mask)
    is_likely = cluster_strength > LOW_THRESHOLD * cluster_strength.max()
    if min(is_likely.sum(), (~is_likely).sum()) < CLUSTER_COUNT:
        return is_likely
    labels = np.where(is_likely, cv2.GC_PR_FGD, np.where(search_mask, cv2.GC_PR_BGD, cv2.GC_BGD)).astype(np.uint8)
    labels[erode_mask(is_likely, 2) & (strength > HIGH_THRESHOLD)] = cv2.GC_FGD
    cv2.grabCut(
        to_uint8(original), labels, (0, 0, 0, 0), np.zeros((1, 65)), np.zeros((1, 65)), 2, cv2.GC_INIT_WITH_MASK
    )
    return np.isin(labels, (cv2.GC_FGD, cv2.GC_PR_FGD))


def segment_recolored_object(original: Array, strength: Array, change_mask: BoolMask) -> BoolMask | None:
    """Return the object near `change_mask` that [H, W] `strength` covers, or None if no object explains the change."""
    search_mask = dilate_mask(change_mask, round(SEARCH_RADIUS_FRACTION * max(change_mask.shape)) + 1)
    crop, object_mask = find_padded_box(search_mask).slices, np.zeros_like(change_mask)
    object_mask[crop] = segment_with_grabcut(original[crop], strength[crop], search_mask[crop])
    is_strong = strength > HIGH_THRESHOLD
    # A component that hardly changed is another object of the same color.
    object_mask &= sum_per_component(object_mask, is_strong) > 0.1 * sum_per_component(object_mask, object_mask)
    return object_mask if (object_mask & is_strong).sum() >= MIN_EXPLAINED_FRACTION * is_strong.sum() else None


def measure_boundary_step(strength: Array, object_mask: BoolMask, distance: int) -> float:
    """Return the relative drop of `strength` from `distance` pixels inside the outline to as far outside it."""
    inner, outer = (
        erode_mask(mask, distance) & ~erode_mask(mask, distance + 1) for mask in (object_mask, ~object_mask)
    )
    if not (inner.any() and outer.any()):
        return 1
    return float((np.median(strength[inner]) - np.median(strength[outer])) / (np.median(strength[object_mask]) + 1e-6))


def estimate_color_per_lightness(
    original: Array, result: Array, strength: Array, object_mask: BoolMask, boundary_width: int
) -> Array:
    """Return the [H, W, 3] ratio of `result` to the lightness of `original`, extrapolated from inside the object."""
    # The boundary is mixed with the background, and a weakly changed part may be one that the model missed.
    valid_mask = object_mask & (strength > LOW_THRESHOLD)
    valid_mask = interior if (interior := valid_mask & erode_mask(object_mask, boundary_width)).any() else valid_mask
    lightness = compute_lightness(original)
    ratio = apply_normalized_convolution(
        multiply_channels(result, 1 / lightness), lightness * valid_mask, boundary_width / 2
    )
    return push_pull_fill(ratio, valid_mask)


def recolor_object(image: Array, weight: Array, pair: AlignedPair, edit_mask: EditMask) -> bool:
    """Recolor the object that `edit_mask` lies on in `image`, in place, and write its alpha matte to [H, W] `weight`.

    Return False, and write nothing, if the change is not on an object of distinct color or already follows its outline.
    """
    size = limit_area(get_size(image), COMPARISON_RESOLUTION)
    corrected = pair.remove_color_drift(pair.result, edit_mask.weight == 0)
    original, change_mask = to_rgb_array(resize_image(image, size)), resize_mask_any(edit_mask.weight, size)
    # Normalized by lightness, since a shaded part changes less for the same new color.
    lightness: Array = compute_lightness(corrected) + compute_lightness(pair.original)
    squared_change = compute_squared_norm(corrected - pair.original)
    squared_change /= lightness
    change = resize_image(np.sqrt(squared_change), size)
    change *= change_mask
    if not change.any():
        return False
    strength = apply_linear_ramp(change, 0, float(np.quantile(change[change > 0], 0.9)))
    object_mask = segment_recolored_object(original, strength, change_mask)
    result_pixel_size = max(round(size.height / pair.size.height), 1)
    if object_mask is None or measure_boundary_step(strength, object_mask, result_pixel_size) > MAX_BOUNDARY_STEP:
        return False
    result = resize_image(corrected, size)
    color = estimate_color_per_lightness(original, result, strength, object_mask, 3 * result_pixel_size)
    apply_recoloring(image, weight, original, object_mask, color)
    return True


def apply_recoloring(
    image: Array, weight: Array, original: Array, object_mask: BoolMask, color_per_lightness: Array
) -> None:
    """Recolor `image` in place, and write the object's alpha matte to [H, W] `weight`.

    The other arguments cover `image` at about `COMPARISON_RESOLUTION`.
    In the trimap's unknown band, alpha is a pixel's projection onto the line from background to foreground color.
    """
    size = get_size(image)
    interior, support = erode_mask(object_mask, 1), dilate_mask(object_mask, 1)
    box = find_padded_box(support).rescale(get_size(support), size)

    def upsample(values: Array) -> Array:
        return upsample_box(values.astype(np.float32, copy=False), size, box)

    rgb, background = image[box.slices][..., :3], push_pull_fill(original, ~support)
    contrast = upsample(push_pull_fill(original, interior if interior.any() else object_mask) - background)
    difference: Array = rgb - upsample(background)
    alpha = sum_channels(np.multiply(difference, contrast, out=difference))
    alpha += MIN_COLOR_CONTRAST**2 * upsample(object_mask)
    alpha /= compute_squared_norm(contrast) + MIN_COLOR_CONTRAST**2
    weight[box.slices] = alpha = apply_linear_ramp(alpha, 0.1, 0.9).clip(upsample(interior), upsample(support))
    # By the compositing equation, the pixel changes by alpha times the change of its foreground color.
    foreground: Array = rgb + multiply_channels(contrast, 1 - alpha)
    new_foreground = multiply_channels(upsample(color_per_lightness), compute_lightness(foreground))
    recolored: Array = rgb + multiply_channels(new_foreground - foreground, alpha)
    alpha_blend(rgb, recolored.clip(0, 1, out=recolored), alpha > 0, out=rgb)
