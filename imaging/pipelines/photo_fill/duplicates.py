"""Detecting a reference that is a copy of the target, which would put the masked object back."""

import numpy as np

from ...core.arrays import compute_rms_difference
from ...core.filters import gaussian_blur
from ...core.geometry import Box, get_size, limit_area
from ...core.resize import resize_image
from ...core.types import Array

WORKING_RESOLUTION = 128
MAX_DIFFERENCE = 0.02  # RMS on the scale of 0 to 1; above what JPEG compression leaves at that resolution


def is_duplicate(target: Array, reference: Array, box: Box) -> bool:
    """Return whether `reference` equals `target` over all of `box`, masked pixels included."""
    if get_size(reference) != get_size(target):
        return False
    size = limit_area(box.size, WORKING_RESOLUTION)
    first, second = (resize_image(image[box.slices], size)[..., :3] for image in (target, reference))
    return bool(np.max(gaussian_blur(compute_rms_difference(first, second), 1)) < MAX_DIFFERENCE)
