"""From a user's mask to the region to inpaint: its bounding box, its dilation and its blend band."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .geometry import Box, Size, get_size
from .mask_normalization import MASK_THRESHOLD as MASK_THRESHOLD
from .mask_normalization import harden_steep_edges, normalize_mask
from .opencv import cv2
from .progress import check_cancellation
from .types import Array, BoolMask

MIN_TILE_SIZE = 128


@dataclass(frozen=True, eq=False)
class InpaintRegion:
    """Both arrays cover `box`. `weight` is 1 where the image is replaced, and falls to 0 across the blend band."""

    box: Box
    weight: Array
    input_mask: BoolMask  # before dilation

    @classmethod
    def create_empty(cls, box: Box) -> "InpaintRegion":
        return cls(box, np.zeros(box.size, np.float32), np.zeros(box.size, bool))

    @classmethod
    def merge_regions(cls, regions: Sequence["InpaintRegion"]) -> "InpaintRegion":
        merged = cls.create_empty(Box.from_union(region.box for region in regions))
        for region in regions:
            merged.weight[region.box.relative_to(merged.box).slices] += region.weight
            merged.input_mask[region.box.relative_to(merged.box).slices] |= region.input_mask
        return merged

    @cached_property
    def repaint_mask(self) -> BoolMask:
        """The pixels of `box` whose original content must not be used."""
        return (self.weight == 1) | self.input_mask

    def crop_repaint_mask(self, window: Box) -> BoolMask:
        """Return `repaint_mask` over `window`, which is any box of the image."""
        mask, overlap = np.zeros(window.size, bool), self.box.intersect(window)
        mask[overlap.relative_to(window).slices] = self.repaint_mask[overlap.relative_to(self.box).slices]
        return mask


def find_bounding_box(mask: Array, image_size: Size | None = None) -> Box | None:
    """Return the bounding box of `mask` above `MASK_THRESHOLD`, rescaled to `image_size`, or None if it is empty."""
    is_set = mask if mask.dtype == bool else mask > MASK_THRESHOLD
    left, top, width, height = cv2.boundingRect(is_set.view(np.uint8))
    box = Box(top, left, top + height, left + width)
    return box.rescale(get_size(mask), image_size or get_size(mask)) if width else None


def crop_normalized_mask(mask: Array, image_size: Size, box: Box) -> Array:
    """Return the normalized `mask` over `box` of the image, max-pooled from the mask's own resolution."""
    mask_size = get_size(mask)
    source_box = box.rescale(image_size, mask_size)
    cropped = harden_steep_edges(normalize_mask(mask[source_box.slices]))
    for axis, span in enumerate(box.slices if mask_size != image_size else ()):
        edges = np.arange(span.start, span.stop + 1) * mask_size[axis]
        first, last = (e // image_size[axis] - source_box.slices[axis].start for e in (edges[:-1], edges[1:] - 1))
        offsets = range((last - first).max() + 1)
        cropped = np.max([cropped.take(np.minimum(first + offset, last), axis) for offset in offsets], 0)
    return cropped


def add_blend_band(weight: Array, grow: int, blend: int) -> Array:
    """Dilate the 1s of `weight` by `grow` pixels, in place, and fall off by a smoothstep over `blend` more.

    The distance transform runs only on tiles along the boundary, so the cost follows its length and not the area.
    """
    size, radius, is_outside = get_size(weight), grow + blend, (weight < 1).view(np.uint8)
    for tile in Box.from_size(size).split_into_tiles(max(MIN_TILE_SIZE, 4 * radius)):
        check_cancellation()
        window = tile.expand(radius, size)
        if not is_outside[window.slices].all() and is_outside[tile.slices].any():
            distance = cv2.distanceTransform(is_outside[window.slices], cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
            # Its last bit varies between runs, which would decide whether a pixel at exactly `grow` is replaced.
            distance = np.sqrt(np.rint(np.square(distance[tile.relative_to(window).slices])))
            ramp = np.clip((radius + 1 - distance) / (blend + 1), 0, 1) * (distance <= radius)
            np.maximum(weight[tile.slices], ramp * ramp * (3 - 2 * ramp), out=weight[tile.slices])
    return weight


def build_inpaint_region(mask: Array, image_size: Size, grow: int, blend: int) -> InpaintRegion | None:
    """Return None for an empty `mask`, which may have any resolution. `grow` and `blend` are in image pixels."""
    if (box := find_bounding_box(mask, image_size)) is None:
        return None
    box = box.expand(grow + blend, image_size)
    weight = crop_normalized_mask(mask, image_size, box)
    return InpaintRegion(box, input_mask=weight > 0, weight=add_blend_band(weight, grow, blend))
