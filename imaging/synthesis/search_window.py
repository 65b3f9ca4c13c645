"""The part of an image in which sources for one hole are sought, at a working resolution that follows the hole."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..core.conversion import RGB_TO_OPPONENT, to_grayscale
from ..core.geometry import Box, Size, compute_geometric_mean_side, get_size, scale_size
from ..core.masked_image import MaskedImage, crop_premultiplied, unpremultiply_alpha
from ..core.masks import find_bounding_box
from ..core.morphology import compute_distance_transform, dilate_mask, erode_mask
from ..core.opencv import cv2
from ..core.push_pull import fill_invalid_pixels
from ..core.resize import resize_image, splat_mask
from ..core.transforms import get_crop_to_image_matrix
from ..core.types import Array, BoolMask

# The hole's side at the working resolution is a power of its side in the image, so that time grows less than its area.
WORKING_SIDE_FACTOR = 3.8
WORKING_SIDE_EXPONENT = 0.45
MAX_WORKING_BOX_SIDE = 130  # the geometric mean side of the hole's bounding box
SEARCH_RADIUS = 2.5  # hole sides
CONTEXT_RADIUS = 0.3  # hole sides
MIN_CONTEXT_PIXELS = 4
CONTEXT_DECAY = 0.1  # hole sides
RGB_TO_FEATURES = RGB_TO_OPPONENT * [[1], [1.5], [1.5]]
TEXTURE_WEIGHT = 1.3


@dataclass(frozen=True, eq=False)
class SearchWindow:
    box: Box  # in the image
    features: Array  # [5, H, W]: luminance, two chrominances, and horizontal and vertical texture
    valid_mask: BoolMask
    context_box: Box  # in the window: the hole and the surroundings that are compared
    hole_mask: BoolMask  # over `context_box`
    hole_side: float  # in working pixels

    @property
    def window_to_image(self) -> Array:
        return get_crop_to_image_matrix(self.box, get_size(self.valid_mask))

    @property
    def known_mask(self) -> BoolMask:
        return self.valid_mask[self.context_box.slices]

    @cached_property
    def luminance_jet(self) -> Array:
        """[H, W, 4]: luminance, its x and y derivatives, and 1 where all three are valid."""
        luminance = self.features[0]
        derivatives = [cv2.Sobel(luminance, -1, order, 1 - order, ksize=1, scale=0.5) for order in (1, 0)]
        validity = self.valid_mask.astype(np.float32)
        validity[[0, -1]] = validity[:, [0, -1]] = 0
        return cv2.merge([luminance, *derivatives, validity])

    @property
    def context_features(self) -> Array:
        return self.features[:, *self.context_box.slices]

    @cached_property
    def context_weight(self) -> Array:
        """Weights over the context box that decay away from the hole, and are 0 on invalid pixels."""
        distance = compute_distance_transform(self.hole_mask) / max(CONTEXT_DECAY * self.hole_side, 1.5)
        return np.exp(-np.minimum(distance, 20)) * self.known_mask


def compute_texture_features(rgb: Array, valid_mask: BoolMask, size: Size) -> list[Array]:
    """Return the mean absolute x and y derivatives of `rgb` at `size` (Newson et al., 2014).

    They tell a fine texture from a flat area of the same color, which downscaling makes alike.
    """
    gray, weight = to_grayscale(rgb), erode_mask(valid_mask, 1, square=True).astype(np.float32)
    derivatives = [np.abs(cv2.filter2D(gray, -1, np.reshape([1.0, -1.0], shape))) for shape in ((1, 2), (2, 1))]
    maps = [derivative * weight for derivative in derivatives] + [weight]
    *sums, count = (cv2.blur(resize_image(values, size), (3, 3)) for values in maps)
    return [TEXTURE_WEIGHT * np.sqrt(np.maximum(total, 0) / (count + 1e-3) + 1e-3) for total in sums]


def measure_hole_side(hole_mask: BoolMask) -> float:
    """Return the side of a square of the hole's area, or twice the thickness of a thin hole: its unit of length."""
    thickness = 2 * float(compute_distance_transform(~np.pad(hole_mask, 1)).max())
    return min(math.sqrt(np.count_nonzero(hole_mask)), 2 * thickness)


def extract_search_window(image: MaskedImage, hole_box: Box, hole_mask: BoolMask, side: float) -> SearchWindow:
    """Return the window around `hole_mask`, which covers `hole_box` of `image`. Its hole side is `side`."""
    bounds = find_bounding_box(hole_mask)
    assert bounds is not None
    scale = WORKING_SIDE_FACTOR * side ** (WORKING_SIDE_EXPONENT - 1)
    scale = min(scale, MAX_WORKING_BOX_SIDE / compute_geometric_mean_side(bounds.size), 1)
    context_radius = max(CONTEXT_RADIUS * side * scale, MIN_CONTEXT_PIXELS)
    box = hole_box.expand(math.ceil(SEARCH_RADIUS * side + 2 * context_radius / scale), image.size)
    size = scale_size(box.size, scale)
    fine_rgba = crop_premultiplied(image, box, scale_size(size, 2) if scale < 0.5 else box.size)
    rgba = resize_image(fine_rgba, size)
    rgb, valid_mask = unpremultiply_alpha(rgba).rgb, rgba[..., 3] > 0.99

    context_box = (
        bounds.translate(hole_box.top, hole_box.left)
        .relative_to(box)
        .rescale(box.size, size)
        .expand(round(context_radius), size)
    )
    to_context = np.linalg.inv(get_crop_to_image_matrix(box, size)) @ get_crop_to_image_matrix(hole_box, hole_box.size)
    to_context[:2, 2] -= context_box.left, context_box.top
    working_hole = splat_mask(hole_mask, to_context, context_box.size)
    working_hole |= dilate_mask(working_hole, 1, square=True) & ~valid_mask[context_box.slices]
    valid_mask[context_box.slices] &= ~working_hole

    rgb = fill_invalid_pixels(rgb, valid_mask, 2)
    color = cv2.transform(rgb, RGB_TO_FEATURES)
    texture = compute_texture_features(*unpremultiply_alpha(fine_rgba), size)
    features = np.stack([*cv2.split(color), *texture])
    return SearchWindow(box, features, valid_mask, context_box, working_hole, side * scale)
