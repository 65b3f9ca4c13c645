"""Copying the chosen sources at the image's full resolution."""

import numpy as np

from ..core.arrays import multiply_channels
from ..core.filters import apply_normalized_convolution, gaussian_blur
from ..core.geometry import Box
from ..core.masked_image import MaskedArray, MaskedImage, warp_masked_image
from ..core.masks import find_bounding_box
from ..core.transforms import get_crop_to_image_matrix
from ..core.warp import warp_perspective
from .labeling import Labeling
from .search_window import SearchWindow

FEATHER_SIGMA = 1.2  # working pixels
FEATHER_EXPONENT = 3  # narrows the feather again, which leaves a rounded seam in place of a staircase
MIN_WEIGHT = 1e-5


def render_labeling(image: MaskedImage, box: Box, window: SearchWindow, labeling: Labeling) -> MaskedArray:
    """Return `box` of `image` as `labeling` composes it. It is invalid where no valid source was chosen."""
    context_to_image = window.window_to_image @ labeling.transforms[0]
    image_to_context = np.linalg.inv(context_to_image)
    sums, weight_sum = np.zeros((*box.size, 3), np.float32), np.zeros(box.size, np.float32)
    for label in np.unique(labeling.labels):
        is_chosen = labeling.labels == label
        if label == 0:
            is_chosen &= window.known_mask
        coarse_weight = np.maximum(gaussian_blur(is_chosen, FEATHER_SIGMA) - 0.05, 0) ** FEATHER_EXPONENT
        weight = warp_perspective(coarse_weight, image_to_context @ get_crop_to_image_matrix(box, box.size), box.size)
        if (support := find_bounding_box(weight > 0)) is None:
            continue
        crop_to_context = image_to_context @ get_crop_to_image_matrix(
            support.translate(box.top, box.left), support.size
        )
        crop_to_source = window.window_to_image @ labeling.transforms[label] @ crop_to_context
        if np.allclose(np.abs(crop_to_source[:2, :2]), np.eye(2)):  # whole pixels keep the grain as it is
            crop_to_source = np.rint(crop_to_source)
        rgb, valid_mask = warp_masked_image(image, crop_to_source, support.size)
        offsets = apply_normalized_convolution(labeling.offsets, is_chosen, 1.5)
        weight = weight[support.slices] * valid_mask
        sums[support.slices] += multiply_channels(
            rgb + warp_perspective(offsets, crop_to_context, support.size), weight
        )
        weight_sum[support.slices] += weight
    return MaskedArray(multiply_channels(sums, 1 / np.maximum(weight_sum, MIN_WEIGHT)), weight_sum >= MIN_WEIGHT)
