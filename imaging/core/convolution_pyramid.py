"""Scattered data interpolation by a convolution pyramid (Farbman et al., 2011)."""

import math

import numpy as np

from .arrays import multiply_channels
from .geometry import Size, get_size
from .opencv import cv2
from .resize import resize_image
from .types import Array

LEVEL_GAIN = 0.25  # of each level relative to the next finer one; 2**-n gives a kernel that decays as r**-(2 + n)


def apply_pyramid_filter(image: Array) -> Array:
    """Return the sum of the levels of the Gaussian pyramid of `image`, weighted by powers of `LEVEL_GAIN`."""
    pyramid = [image]
    while max(get_size(pyramid[-1])) > 2:
        pyramid.append(cv2.pyrDown(pyramid[-1]))
    total = pyramid.pop()
    for level in reversed(pyramid):
        total = cv2.scaleAdd(cv2.pyrUp(total, dstsize=level.shape[1::-1]), LEVEL_GAIN, level)
    return total


def interpolate_inverse_distance(values: Array, weight: Array, block_size: int) -> Array:
    """Return the Shepard interpolation of finite [H, W, C] `values` under [H, W] `weight`, or 0 if that is all 0.

    Values are first averaged over blocks of `block_size` pixels. Unlike `push_pull_fill`, this takes relative weights
    and does not reproduce its samples exactly, and it needs half of the calls, which dominate on small arrays.
    """
    size, weight = get_size(weight), weight.astype(np.float32, copy=False)
    grid_size = Size(*(math.ceil(length / block_size) for length in size))
    sums, weights = (
        apply_pyramid_filter(resize_image(x, grid_size)) for x in (multiply_channels(values, weight), weight)
    )
    return resize_image(multiply_channels(sums, 1 / (weights + 1e-35)), size)
