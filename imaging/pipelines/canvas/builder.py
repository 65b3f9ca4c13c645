"""Stitch Canvas: choosing crops around the masked regions, and rendering [reference | target] canvases."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ...core.batches import get_batch_item
from ...core.conversion import to_array
from ...core.geometry import Box, Size
from ...core.mask_components import mask_out_regions
from ...core.mask_inputs import parse_masks_for_images
from ...core.masks import InpaintRegion, build_inpaint_region
from ...core.placement import (
    Placement,
    add_context_margin,
    choose_panel_size,
    compute_placement,
    pad_to_panel,
    sample_crop,
)
from ...core.progress import track_progress
from ...core.resize import resize_mask_conservative
from ...core.types import Array
from ...core.validation import CHECK_SOURCE_HINT, validate_finite, validate_images
from ...photometric.references import Reference
from ...registration.features import FeatureMatcher
from .crop_clustering import cluster_regions
from .layout import Layout, TargetPanel
from .reference_panel import ReferencePanel, select_related_views

MAX_CANVASES_PER_IMAGE = 8  # ComfyUI cannot split a latent batch to fit a GPU


@dataclass(frozen=True)
class CropOptions:
    """The Stitch Canvas widgets of the same names."""

    panel_size: int
    zoom: bool
    grow: int
    blend: int
    one_crop: bool = False

    def get_crop_boxes(self, region: InpaintRegion, image_size: Size) -> tuple[Box, Box]:
        """Return the box that a panel must show, and that box with its context margin."""
        box = region.box if self.zoom else Box.from_size(image_size)
        return box, add_context_margin(box, image_size)


def build_layout(
    images: torch.Tensor, masks: torch.Tensor, references: Sequence[Sequence[Reference]], options: CropOptions
) -> Layout:
    """Return a target for each crop of each image. `references` has one list for all images, or one for each."""
    images = validate_images(images, "target")
    masks, size = parse_masks_for_images(masks, images, "mask", "target"), Size.from_image(images)
    clusters = find_region_clusters(to_array(masks), size, len(references[0]), options)
    crops = [options.get_crop_boxes(region, size)[1] for regions in clusters for region in regions]
    panel_size, targets, matcher = choose_panel_size(crops, size, options.panel_size), [], FeatureMatcher()
    for index in track_progress(range(max(len(images), len(clusters), len(references))), 0.9):
        image, regions = to_array(get_batch_item(images, index)), clusters[index % len(clusters)]
        masked_image = mask_out_regions(image, regions)
        for region in track_progress(regions):
            placement = compute_placement(*options.get_crop_boxes(region, size), size, panel_size)
            views = tuple(
                ReferencePanel(reference, masked_image, region.box, placement, options.zoom, matcher)
                for reference in references[index % len(references)]
            )
            targets.append(build_target_panel(image, region, regions, placement, views))
    return Layout(tuple(targets), images.dtype)


def find_region_clusters(masks: Array, size: Size, view_count: int, options: CropOptions) -> list[list[InpaintRegion]]:
    """Return, for each of `masks`, a region for each crop. An empty mask gets one empty region, and passes through."""
    max_count = MAX_CANVASES_PER_IMAGE // (view_count or 1) if options.zoom and not options.one_crop else 1
    regions = [build_inpaint_region(mask, size, options.grow, options.blend) for mask in track_progress(masks, 0.1)]
    empty = InpaintRegion.create_empty(next((region.box for region in regions if region), Box.from_size(size)))
    return [cluster_regions(region, size, options.panel_size, max_count) if region else [empty] for region in regions]


def build_target_panel(
    image: Array,
    region: InpaintRegion,
    all_regions: Sequence[InpaintRegion],
    placement: Placement,
    views: tuple[ReferencePanel, ...],
) -> TargetPanel:
    """Crop `image` for `region`. All of `all_regions` are masked, so that the model copies from none of them."""
    panel = pad_to_panel(sample_crop(image[..., :3], placement), placement)
    repaint_mask = np.any([other.crop_repaint_mask(placement.source_box) for other in all_regions], 0)
    mask = pad_to_panel(resize_mask_conservative(repaint_mask, placement.destination_box.size), placement)
    for pixels in (panel, *(view.panel for view in views)):
        validate_finite(pixels, "target` or `reference", CHECK_SOURCE_HINT)
    is_view_used = select_related_views(views, panel, mask)
    return TargetPanel(
        image, region, placement, repaint_mask, panel, mask, views, is_view_used, region is all_regions[0]
    )


def render_canvases(layout: Layout) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the canvases and their masks. The masked content is kept, for sampling at a `denoise` below 1."""
    shape, seam = (len(layout.targets), layout.view_count, *layout.canvas_size), layout.seam_column
    canvases, masks = np.zeros((*shape, 3), np.float32), np.zeros(shape, np.float32)
    for index, target in enumerate(track_progress(layout.targets)):
        canvases[index, :, :, seam:], masks[index, :, :, seam:] = target.panel, target.mask
        for view, canvas in zip(target.views, canvases[index], strict=False):
            canvas[:, :seam] = view.panel
    return torch.from_numpy(canvases).flatten(0, 1), torch.from_numpy(masks).flatten(0, 1)
