"""Splitting an inpaint region into parts that can each be aligned to their own surroundings."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from .geometry import Size, compute_geometric_mean_side, get_size
from .masked_image import MaskedImage
from .masks import InpaintRegion, find_bounding_box
from .types import Array
from .warp import MAX_WARP_SIDE_LENGTH

GRID_CELL_COUNT = 48  # across the image; components in adjacent cells stay together
MIN_RELATIVE_LENGTH = 0.35  # of the image's geometric mean side, for a region to count as elongated
MIN_LENGTH_PIXELS = 500
MAX_WIDTH_TO_LENGTH = 0.12


def extract_subregion(region: InpaintRegion, weight: Array, top: int, left: int) -> InpaintRegion:
    """Return the nonzero part of `weight`, whose origin is (`top`, `left`) in `region.box`, as a region."""
    box = find_bounding_box(weight > 0)
    assert box is not None
    weight, box = weight[box.slices], box.translate(top, left)
    return InpaintRegion(
        box.translate(region.box.top, region.box.left), weight, region.input_mask[box.slices] & (weight > 0)
    )


def split_connected_regions(region: InpaintRegion, image_size: Size) -> list[InpaintRegion]:
    """Return the connected components of `region` on a coarse grid, in raster order."""
    cell_size = math.ceil(compute_geometric_mean_side(image_size) / GRID_CELL_COUNT)
    height, width = region.box.size
    row_maxima = np.stack([region.weight[top : top + cell_size].max(0) for top in range(0, height, cell_size)])
    labels, _ = ndimage.label(np.maximum.reduceat(row_maxima, range(0, width, cell_size), 1) > 0, np.ones((3, 3)))
    components = []
    for label, cells in enumerate(ndimage.find_objects(labels), 1):
        rows, columns = (slice(span.start * cell_size, span.stop * cell_size) for span in cells)
        weight = region.weight[rows, columns]
        is_member = (labels[cells] == label).repeat(cell_size, 0).repeat(cell_size, 1)
        weight = weight * is_member[: len(weight), : weight.shape[1]]
        components.append(extract_subregion(region, weight, rows.start, columns.start))
    return components


def split_elongated_region(region: InpaintRegion, image_size: Size) -> list[InpaintRegion]:
    """Bisect a long thin `region`, such as a wire, or one too large to warp, until each part is neither."""
    length, area = max(region.box.size), np.count_nonzero(region.weight)
    is_short = length < max(MIN_RELATIVE_LENGTH * compute_geometric_mean_side(image_size), MIN_LENGTH_PIXELS)
    if is_short or (area > MAX_WIDTH_TO_LENGTH * length**2 and length <= MAX_WARP_SIDE_LENGTH):
        return [region]
    axis = region.box.size.index(length)
    first, second = np.array_split(region.weight, 2, axis)
    origin = (0, first.shape[1]) if axis else (len(first), 0)
    halves = extract_subregion(region, first, 0, 0), extract_subregion(region, second, *origin)
    return [part for half in halves for part in split_elongated_region(half, image_size)]


def mask_out_regions(image: Array, regions: Sequence[InpaintRegion]) -> MaskedImage:
    invalid_mask = np.zeros(get_size(image), bool)  # takes no memory until it is written
    for region in regions:
        invalid_mask[region.box.slices] |= region.repaint_mask
    return MaskedImage(image, invalid_mask)
