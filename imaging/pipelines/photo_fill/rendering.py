"""Rendering the fused layers at the target's full resolution."""

from collections.abc import Sequence

import numpy as np

from ...core.arrays import compute_squared_norm, multiply_channels
from ...core.filters import apply_normalized_convolution
from ...core.geometry import Box
from ...core.masked_image import MaskedArray, MaskedImage, crop_masked_image
from ...core.masks import find_bounding_box
from ...core.push_pull import fill_invalid_pixels
from ...core.transforms import create_pixel_grid, get_crop_to_image_matrix, transform_points
from ...core.types import Array
from ...core.warp import sample_bilinear
from ...photometric.seam_offset import BOUNDARY_MARGIN, apply_membrane_offset
from ...photometric.sharpness import match_sharpness
from ...registration.context_window import ContextWindow
from ...registration.flow_interpolation import interpolate_edge_aware
from .alignment import AlignedReference
from .fusion import blend_maps

OFFSET_DEVIATION = 0.05  # the local variation of a color difference at which it has half its weight
MAX_OFFSET = 0.5  # a color difference's length
ZERO_OFFSET_WEIGHT = 0.001  # far from any measured difference, the offset tends to 0


def get_box_to_window_matrix(box: Box, window: ContextWindow) -> Array:
    return np.linalg.inv(window.window_to_image) @ get_crop_to_image_matrix(box, box.size)


def map_box_to_window(box: Box, window: ContextWindow) -> Array:
    """Return the [H, W, 2] position in `window` of each pixel of `box` in the target."""
    return transform_points(get_box_to_window_matrix(box, window), create_pixel_grid(box.size))


def estimate_surface_offsets(window: ContextWindow, layers: Sequence[AlignedReference], weights: Array) -> Array:
    """Return the color differences that remain around the region, interpolated inwards within each surface.

    One color transform cannot fit both a wall and a sky whose brightness has changed on its own.
    """
    fused = blend_maps(weights, np.array([layer.warped.rgb for layer in layers]))
    difference, overlap_mask = window.rgb - fused, window.valid_mask & (weights.sum(0) > 0.5)
    mean = apply_normalized_convolution(difference, overlap_mask, 3)
    variance = apply_normalized_convolution(compute_squared_norm(difference - mean), overlap_mask, 3)
    # A difference that varies is a misalignment, and a very large one is another object.
    weight = overlap_mask / (1 + variance / OFFSET_DEVIATION**2) * (compute_squared_norm(mean) < MAX_OFFSET**2)
    weight = weight.astype(np.float32) + ZERO_OFFSET_WEIGHT
    return interpolate_edge_aware(multiply_channels(mean, 1 - ZERO_OFFSET_WEIGHT / weight), weight, fused)


def render_fill(
    target: MaskedImage, region_box: Box, window: ContextWindow, layers: Sequence[AlignedReference], weights: Array
) -> MaskedArray:
    """Return `region_box` as `layers` blended by `weights`, and matched to `target` in sharpness and color.

    It is invalid where the weights of the valid samples sum to a half or less.
    """
    box = region_box.expand(BOUNDARY_MARGIN, target.size)
    points, original = map_box_to_window(box, window), crop_masked_image(target, box)
    fill, weight_sum = np.zeros((*box.size, 3), np.float32), np.zeros(box.size, np.float32)
    for layer, window_weight in zip(layers, weights, strict=True):
        weight = sample_bilinear(window_weight, points)
        if support := find_bounding_box(weight > 0):
            rgb, valid_mask = layer.sample_reference(points[support.slices])
            weight = weight[support.slices] * valid_mask
            fill[support.slices] += multiply_channels(rgb, weight)
            weight_sum[support.slices] += weight
    is_supplied = weight_sum > 0.5
    fill, overlap_mask = multiply_channels(fill, 1 / np.maximum(weight_sum, 1e-6)), original.valid_mask & is_supplied
    fill += sample_bilinear(estimate_surface_offsets(window, layers, weights), points)
    seamless = apply_membrane_offset(
        match_sharpness(fill_invalid_pixels(fill, is_supplied, 4), original.rgb, overlap_mask),
        original.rgb,
        overlap_mask,
        2,
    )
    inner = region_box.relative_to(box).slices
    return MaskedArray(seamless[inner], is_supplied[inner])
