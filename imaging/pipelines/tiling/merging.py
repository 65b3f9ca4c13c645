"""Merge Tiles: blending a model's tiles back into one image without seams."""

from collections.abc import Sequence

import numpy as np
import torch

from ...core.arrays import compute_squared_norm, multiply_channels
from ...core.batches import copy_images
from ...core.compositing import alpha_blend
from ...core.conversion import to_array
from ...core.dynamic_range import clip_highlights, find_peak, is_unclipped, restore_highlights
from ...core.geometry import Box, get_size, scale_size
from ...core.progress import track_progress
from ...core.resize import resize_antialiased, resize_image
from ...core.types import Array
from ...core.validation import validate_finite, validate_images
from ...photometric.seam_offset import remove_color_offset
from .splitting import Tile, Tiling

BAND_SCALES = 2, 8  # pixels; two tiles may be correlated in one band and not in the other


def merge_tiles(batches: Sequence[torch.Tensor], tiling: Tiling) -> torch.Tensor:
    """Return the images with the tiles of `batches` blended in, their highlights restored and their subjects kept."""
    results = [result for batch in batches for result in to_array(validate_images(batch, "tiles")[..., :3])]
    panel_size = tiling.tiles[0].placement.panel_size
    if len(results) != len(tiling.tiles) or not all(get_size(r).has_same_aspect_ratio(panel_size) for r in results):
        raise ValueError(
            f"`tiles` has {len(results)} of {get_size(results[0])} but `tiling` describes {len(tiling.tiles)} of "
            f"{panel_size}. Connect one result for each tile, and the Split Tiles that made them."
        )
    merged = copy_images(tiling.images, len(tiling.images))
    guides = tiling.images.copy() if any(map(is_unclipped, results)) else tiling.images
    for result, tile in zip(results, track_progress(tiling.tiles, 0.9), strict=True):
        validate_finite(result, "tiles")
        is_guide, result, placement = is_unclipped(result), resize_antialiased(result, panel_size), tile.placement
        if is_guide:
            guides[tile.batch_index, *placement.source_box.slices, :3] = result[placement.destination_box.slices]
        blend_tile(merged[tile.batch_index, *placement.source_box.slices, :3], clip_highlights(result), tile, tiling)
    for image, original, guide, subject in zip(merged, tiling.images, guides, tiling.subject_regions, strict=True):
        if find_peak(guide) > 1:
            restore_highlights(np.minimum(image, 1, out=image)[..., :3], guide[..., :3])
        window = image[subject.box.slices]
        alpha_blend(window, original[subject.box.slices], subject.weight, out=window)
    return torch.from_numpy(merged)


def blend_tile(destination: Array, result: Array, tile: Tile, tiling: Tiling) -> None:
    """Write `result` to `destination` with the input tile's low frequencies, so that neighbors cannot drift apart."""
    original, weight = tiling.crop_image(tile), np.outer(tile.row_weights, tile.column_weights)
    result = remove_color_offset(result, original, tiling.crop_mask(tile))[tile.placement.destination_box.slices]
    for overlap in (box.slices for box in list_overlap_boxes(tile)):
        previous, current, base = destination[overlap].clip(0, 1), result[overlap], original[overlap]
        residual = crossfade_preserving_variance(previous - base, current - base, weight[overlap])
        np.add(base, residual, out=current)
    result.clip(0, 1, out=destination)


def list_overlap_boxes(tile: Tile) -> list[Box]:
    """Return the parts of `tile` in which it fades in: along its top, and then down its left."""
    height, width = tile.placement.source_box.size
    top, left = (int((weights < 1).sum()) for weights in (tile.row_weights, tile.column_weights))
    return [box for box in (Box(0, 0, top, width), Box(top, 0, height, left)) if min(box.size) > 0]


def compute_block_mean(values: Array, block_size: int) -> Array:
    """Average `values` over blocks of `block_size` pixels, and upsample bilinearly to the original size."""
    return resize_image(resize_image(values, scale_size(get_size(values), 1 / block_size)), get_size(values))


def crossfade_preserving_variance(image_a: Array, image_b: Array, weight: Array) -> Array:
    """Blend by [H, W] `weight`, and rescale each band by the variance that averaging uncorrelated textures loses."""
    blended, mixing = alpha_blend(image_a, image_b, weight), 2 * weight * (1 - weight)
    fine_a, fine_b = image_a, image_b
    for block_size in BAND_SCALES:
        coarse_a, coarse_b = (compute_block_mean(image, block_size) for image in (image_a, image_b))
        band_a, band_b = fine_a - coarse_a, fine_b - coarse_b
        energies = compute_squared_norm(band_b - band_a), compute_squared_norm(band_a) + compute_squared_norm(band_b)
        difference, total = (compute_block_mean(energy, 2 * BAND_SCALES[-1]) for energy in energies)
        retained_variance = 1 - mixing * np.minimum(difference / (total + 1e-9), 1)
        blended += multiply_channels(alpha_blend(band_a, band_b, weight), 1 / np.sqrt(retained_variance) - 1)
        fine_a, fine_b = coarse_a, coarse_b
    return blended
