"""Crop Right: compositing a model's fill into the image that it came from, at full resolution."""

import math

import numpy as np
import torch

from ...core.batches import copy_images
from ...core.compositing import blend_fill
from ...core.conversion import to_array, to_rgb_array
from ...core.dynamic_range import clip_highlights, find_peak, is_unclipped, restore_highlights
from ...core.geometry import Box, Size, get_size, scale_size
from ...core.progress import track_progress
from ...core.resize import resize_antialiased
from ...core.types import Array
from ...core.vae_crop import list_uncropped_sizes, undo_vae_crop
from ...core.validation import validate_finite, validate_images
from ...photometric.grain import GRAIN_CONTEXT_MARGIN, match_grain
from ...photometric.seam_offset import remove_color_offset
from ...registration.aligned_pair import undo_drift
from .detail_transfer import transfer_reference_detail, warp_references
from .layout import Layout, TargetPanel
from .ranking import rank_variations

MAX_KEPT_ERROR = 0.1  # per value, for a fill to count as a copy of the masked content


def composite_results(results: torch.Tensor, layout: Layout, ranked: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the images and the fill's weight in each. `results` has the same number of variations for each target."""
    results = validate_images(results, "canvas")
    is_canvas, variation_count = validate_results(results, layout), len(results) // len(layout.targets)
    originals = [target.image for target in layout.targets if target.is_first_region]
    images = copy_images(originals, len(originals) * variation_count)
    masks = np.zeros(images.shape[:3], np.float32)
    for index, target in enumerate(track_progress(layout.targets)):
        if not target.mask.any():
            continue
        variations = to_array(results[index * variation_count : (index + 1) * variation_count, ..., :3])
        panels = [extract_target_panel(clip_highlights(result), target, is_canvas) for result in variations]
        references = [view.panel for view in target.used_views] if ranked else []
        order = rank_variations(panels, target.mask, references) if references else range(variation_count)
        for output_index, variation in enumerate(track_progress(order), layout.image_indices[index] * variation_count):
            model_output = variations[variation, :, results.shape[2] // 2 if is_canvas else 0 :]
            fill = render_full_size_fill(panels[variation], model_output, target)
            blend_fill(images[output_index], target.region, fill)
            masks[output_index][target.region.box.slices] += target.region.weight
    return torch.from_numpy(images).to(layout.dtype), torch.from_numpy(masks)


def validate_results(results: torch.Tensor, layout: Layout) -> bool:
    """Check `results` against `layout`. Return True if they are whole canvases, and False if target crops alone."""
    size = Size.from_image(results)
    is_canvas = bool(layout.seam_column and list_uncropped_sizes(size, layout.canvas_size))
    if not (is_canvas or layout.targets[0].placement.is_plausible_output_size(size)):
        raise ValueError(
            f"`canvas` is {size} but `layout` describes a canvas of {layout.canvas_size} and a crop of "
            f"{layout.panel_size}. Connect either of those whole, at any size, and the layout from the Stitch Canvas "
            "that made it."
        )
    if len(results) % len(layout.targets):
        raise ValueError(
            f"`canvas` has {len(results)} images but `layout` has {len(layout.targets)} crops. "
            "Give the same number of results for each."
        )
    validate_finite(results, "canvas")
    return is_canvas


def extract_target_panel(result: Array, target: TargetPanel, is_canvas: bool) -> Array:
    """Return the target's panel of `result` without the model's color shift and, for a crop alone, its geometric drift.

    The size is a whole multiple of the panel's, so that no detail is lost and the padding ends between two pixels.
    """
    if is_canvas:
        result = undo_vae_crop(
            result, np.tile(target.panel, (1, 2, 1)), np.c_[np.zeros_like(target.mask), ~target.mask]
        )
    height, width = size = scale_size(target.placement.panel_size, math.ceil(len(result) / len(target.panel)))
    if not is_canvas:
        return undo_drift(to_rgb_array(result), target.panel, target.mask.astype(np.float32), size)
    return remove_color_offset(
        resize_antialiased(result, Size(height, 2 * width))[:, width:], target.panel, ~target.mask
    )


def remove_padding(panel: Array, target: TargetPanel) -> Array:
    return panel[target.placement.destination_box.rescale(target.placement.panel_size, get_size(panel)).slices]


def upscale_to_box(panel: Array, target: TargetPanel, box: Box) -> Array:
    """Return `box` of the target at full resolution, as a new array, from a `panel` of any size."""
    crop, source_box = remove_padding(panel, target), target.placement.source_box
    # One axis at a time, so that the large pass covers only the columns of `box`.
    rows, columns = box.relative_to(source_box).slices
    strip = resize_antialiased(crop, Size(len(crop), source_box.size.width))[:, columns]
    return resize_antialiased(strip, Size(source_box.size.height, strip.shape[1]))[rows].copy()


def render_full_size_fill(panel: Array, model_output: Array, target: TargetPanel) -> Array:
    """Return the fill over the region's box: `panel` upscaled, with grain, reference detail and highlights added.

    `model_output` is the same panel as the model gave it, which may exceed 1.
    """
    placement = target.placement
    box = target.region.box.expand(GRAIN_CONTEXT_MARGIN, placement.image_size).intersect(placement.source_box)
    upscaled, original = upscale_to_box(panel, target, box), target.image[box.slices][..., :3]
    crop = to_rgb_array(resize_antialiased(remove_padding(panel, target), placement.destination_box.size))
    is_repainted = target.repaint_mask[box.relative_to(placement.source_box).slices][..., None]

    photo = np.where(is_repainted, upscaled, np.minimum(original, 1))
    fill = match_grain(upscaled.copy(), photo, is_repainted[..., 0], require_context=True)
    transfer_reference_detail(upscaled, fill, box, crop, target)
    fill.clip(0, 1, out=fill)
    if is_unclipped(model_output):
        add_highlights(fill, upscaled, upscale_to_box(model_output, target, box))
    elif find_peak(original) > 1 or any(view.reference.peak > 1 for view in target.used_views):
        masked_content = original if keeps_masked_content(panel, target) else warp_references(box, crop, target)
        add_highlights(fill, upscaled, np.where(is_repainted, masked_content, original))
    return fill[target.region.box.relative_to(box).slices]


def add_highlights(fill: Array, grainless_fill: Array, guide: Array) -> None:
    """Add to `fill` what `restore_highlights` adds to `grainless_fill`. Grain would speckle a saturated area."""
    fill -= (highlights := grainless_fill.clip(0, 1))
    restore_highlights(highlights, guide)
    fill += highlights


def keeps_masked_content(panel: Array, target: TargetPanel) -> bool:
    """Whether the model's `panel` still shows what was under the mask, as at a low `denoise`."""
    errors = np.abs(resize_antialiased(panel, target.placement.panel_size) - target.panel).max(-1)
    # Two saturated areas look the same whatever they show, so they are no evidence.
    errors = errors[target.mask & (target.panel.min(-1) < 1)]
    return bool(len(errors) > 0.05 * target.mask.sum() and np.quantile(errors, 0.95) < MAX_KEPT_ERROR)
