"""The entry point of patch synthesis."""

import numpy as np

from ..core.arrays import apply_linear_ramp
from ..core.compositing import blend_fill
from ..core.geometry import Box
from ..core.masked_image import MaskedArray, MaskedImage, crop_masked_image
from ..core.masks import InpaintRegion, find_bounding_box
from ..core.progress import track_progress
from ..core.push_pull import push_pull_fill
from ..core.types import Array, BoolMask
from ..core.warp import MAX_WARP_SIDE_LENGTH
from .labeling import label_hole
from .proposals import propose_transforms
from .rendering import render_labeling
from .search_window import extract_search_window, measure_hole_side

EFFORT_RAMP = 36, 100  # hole sides in pixels; between them the number of candidates rises to its maximum
MAX_LENGTH_TO_SIDE = 5  # a hole that is longer, in hole sides, such as a wire or a fence, is bisected
MIN_SPLIT_LENGTH = 64  # pixels
MAX_PASS_COUNT = 12


def split_hole(hole_mask: BoolMask, box: Box) -> list[Box]:
    """Return boxes that cover the part of `hole_mask` inside `box`, each of them short or well filled."""
    if (bounds := find_bounding_box(hole_mask[box.slices])) is None:
        return []
    box, length = bounds.translate(box.top, box.left), max(bounds.size)
    if length < MIN_SPLIT_LENGTH or length < min(
        MAX_LENGTH_TO_SIDE * measure_hole_side(hole_mask[box.slices]), MAX_WARP_SIDE_LENGTH
    ):
        return [box]
    return [part for half in box.split_into_tiles((length + 1) // 2) for part in split_hole(hole_mask, half)]


def synthesize_box(image: MaskedImage, box: Box, hole_mask: BoolMask, min_effort: float) -> MaskedArray:
    """Return `box` of `image` with `hole_mask`, which covers `box`, filled wherever a valid source was found."""
    side = measure_hole_side(hole_mask)
    window = extract_search_window(image, box, hole_mask, side)
    if not window.known_mask.any():
        return crop_masked_image(image, box)
    effort = max(float(apply_linear_ramp(side, *EFFORT_RAMP)), min(min_effort, 1))
    transforms = propose_transforms(window, effort)
    labeling = label_hole(window, transforms, effort)
    return render_labeling(image, box, window, labeling)


def interpolate_box(image: MaskedImage, box: Box) -> Array:
    """The last resort, for a hole that has no source of even a few pixels: push-pull from the surroundings."""
    context_box = box.expand(max(box.size), image.size)
    rgb = push_pull_fill(*crop_masked_image(image, context_box))
    return rgb[box.relative_to(context_box).slices]


def write_fill(image: MaskedImage, region: InpaintRegion, fill: MaskedArray) -> None:
    """Blend the valid pixels of `fill` into `region` of `image`, in place, and mark the replaced pixels as valid."""
    assert image.invalid_mask is not None
    if fill.valid_mask.any():
        part = InpaintRegion(region.box, region.weight * fill.valid_mask, region.input_mask & fill.valid_mask)
        blend_fill(image.pixels, part, fill.rgb.clip(0, 1))
        # A partly replaced pixel still shows masked content, so it never becomes a source.
        image.invalid_mask[region.box.slices] &= part.weight < 1


def synthesize_region(image: MaskedImage, region: InpaintRegion, hole_mask: BoolMask, effort_budget: float = 1) -> None:
    """Fill `hole_mask`, which covers `region.box`, from the valid pixels of `image`, and blend by `region.weight`.

    `image` is changed in place, and the replaced pixels become valid, so that later holes continue them. A hole that
    is larger than its sources is filled from its boundary inwards, in several passes. A small hole gets
    few candidates, but at least its part of `effort_budget`, which counts full searches.
    """
    assert image.invalid_mask is not None
    remaining, size = hole_mask.copy(), region.box.size
    for pass_index in range(MAX_PASS_COUNT + 1):
        if not (tiles := split_hole(remaining, Box.from_size(size))):
            return
        for tile in track_progress(tiles, 0.9):
            local_box = tile.expand(8 + max(tile.size) // 16, size)  # includes the band in which the seam may lie
            box, tile_mask = local_box.translate(region.box.top, region.box.left), np.zeros(local_box.size, bool)
            tile_mask[tile.relative_to(local_box).slices] = remaining[tile.slices]
            if pass_index < MAX_PASS_COUNT:
                rgb, is_filled = synthesize_box(image, box, tile_mask, effort_budget / len(tiles))
                is_filled = is_filled & (tile_mask | ~image.invalid_mask[box.slices])
            else:
                rgb, is_filled = interpolate_box(image, box), tile_mask
            part = InpaintRegion(box, region.weight[local_box.slices], region.input_mask[local_box.slices])
            write_fill(image, part, MaskedArray(rgb, is_filled))
            remaining[local_box.slices] &= ~is_filled
