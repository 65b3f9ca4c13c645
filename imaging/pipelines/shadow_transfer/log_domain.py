"""Illumination maps in log RGB, where a gain is additive: conversion, masked smoothing and extrapolation."""

from functools import partial

import numpy as np
from scipy import ndimage

from ...core.arrays import apply_linear_ramp
from ...core.compositing import alpha_blend
from ...core.filters import apply_normalized_convolution, tent_blur
from ...core.push_pull import push_pull_fill
from ...core.types import Array, BoolMask

LOG_OFFSET = 0.02  # added before the logarithm, which would otherwise amplify noise in dark pixels

apply_masked_tent_blur = partial(apply_normalized_convolution, blur=tent_blur)


def to_log_rgb(rgb: Array) -> Array:
    return np.log(np.maximum(rgb, 0) + np.float32(LOG_OFFSET))


def compute_log_chromaticity(log_rgb: Array) -> Array:
    """Subtract the mean of the channels from [..., 3] `log_rgb`, which makes it invariant to intensity."""
    return log_rgb @ (np.eye(3, dtype=np.float32) - np.float32(1 / 3))


def fill_nearest_then_push_pull(image: Array, valid_mask: BoolMask) -> Array:
    """Extrapolate [H, W, 3] `image` from the nearest pixel of `valid_mask`, and by push-pull from 4 to 16 pixels on.

    Push-pull alone would average over a wider area, and lighten a contact shadow.
    """
    distance, indices = ndimage.distance_transform_edt(~valid_mask, return_indices=True)
    near, far = tent_blur(image[*indices], 1), push_pull_fill(image, valid_mask)
    return np.where(valid_mask[..., None], image, alpha_blend(near, far, apply_linear_ramp(distance, 4, 16)))
