"""Restoring the sharpness that resampling removes."""

import numpy as np

from ..core.conversion import to_grayscale
from ..core.filters import gaussian_blur
from ..core.morphology import erode_mask
from ..core.opencv import cv2
from ..core.types import Array, BoolMask

MAX_SHARPENING = 0.8  # the unsharp mask's amount


def match_sharpness(fill: Array, target: Array, valid_mask: BoolMask) -> Array:
    """Unsharp-mask `fill` by the ratio of the mean absolute Laplacians of `target` and `fill` inside `valid_mask`."""
    interior = erode_mask(valid_mask, 1, square=True).view(np.uint8)
    actual, desired = (cv2.mean(np.abs(cv2.Laplacian(to_grayscale(rgb), -1)), interior)[0] for rgb in (fill, target))
    amount = min(max((desired + 1e-4) / (actual + 1e-4) - 1, 0), MAX_SHARPENING)
    return cv2.addWeighted(fill, 1 + amount, gaussian_blur(fill, 1), -amount, 0)
