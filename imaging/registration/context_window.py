"""The crop of the target around a region, at the working resolution at which references are aligned to it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..core.geometry import Box, Size, compute_geometric_mean_side, get_size, limit_area
from ..core.masked_image import MaskedImage, crop_masked_image
from ..core.morphology import compute_distance_transform
from ..core.push_pull import push_pull_fill
from ..core.transforms import get_crop_to_image_matrix
from ..core.types import Array, BoolMask
from .optical_flow import MIN_FLOW_SIDE_LENGTH
from .similarity import compute_texture_similarity

WORKING_RESOLUTION = 352
MARGIN_FRACTION = 0.4  # of the region's geometric mean side
MIN_MARGIN_FRACTION = 0.04  # of the image's, since feature matches locate a region only roughly
BOUNDARY_DECAY_FRACTION = 0.05  # of the window's


@dataclass(frozen=True, eq=False)
class ContextWindow:
    box: Box  # in the target
    rgb: Array
    valid_mask: BoolMask
    boundary_weight: Array  # 1 at the region's boundary, decaying exponentially outwards

    @property
    def size(self) -> Size:
        return get_size(self.rgb)

    @property
    def window_to_image(self) -> Array:
        return get_crop_to_image_matrix(self.box, self.size)

    @cached_property
    def texture_weight(self) -> Array:
        """The [H, W] confidence that optical flow to an identical reference would have."""
        rgb = push_pull_fill(self.rgb, self.valid_mask)
        return compute_texture_similarity(rgb, rgb)


def extract_context_window(target: MaskedImage, region_box: Box, resolution: int = WORKING_RESOLUTION) -> ContextWindow:
    """Return `region_box` and a margin, at no more than about `resolution` squared pixels.

    If `region_box` has no invalid pixel, `boundary_weight` is 1 over all of it.
    """
    margin = max(
        MARGIN_FRACTION * compute_geometric_mean_side(region_box.size),
        MIN_MARGIN_FRACTION * compute_geometric_mean_side(target.size),
        MIN_FLOW_SIDE_LENGTH / 2,
    )
    box = region_box.expand(math.ceil(margin), target.size)
    size = Size(*(max(length, MIN_FLOW_SIDE_LENGTH) for length in limit_area(box.size, resolution)))
    rgb, valid_mask = crop_masked_image(target, box, size)
    box_mask = np.zeros(size, bool)
    box_mask[region_box.relative_to(box).rescale(box.size, size).slices] = True
    hole_mask = box_mask & ~valid_mask
    distance = compute_distance_transform(hole_mask if hole_mask.any() else box_mask)
    weight = np.exp(-distance / (BOUNDARY_DECAY_FRACTION * compute_geometric_mean_side(size)))
    return ContextWindow(box, rgb, valid_mask, weight * valid_mask)
