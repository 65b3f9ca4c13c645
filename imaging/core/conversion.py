"""Conversions between tensors and arrays, and between pixel formats."""

import numpy as np
import torch

from .opencv import cv2
from .types import Array

# Orthonormal opponent color space: luminance and two chrominance axes, which a VAE and film grain affect differently.
RGB_TO_OPPONENT = np.array([[1, 1, 1], [1, 0, -1], [-1, 2, -1]]) / np.sqrt([[3], [2], [6]])


def to_array(tensor: torch.Tensor) -> Array:
    """Return `tensor` as a float32 array. A float32 CPU tensor shares its memory, so the array must not be written."""
    return tensor.to("cpu", torch.float32).numpy()


def to_rgb_array(image: Array) -> Array:
    """Return the first three channels of `image`, contiguous, as OpenCV needs them."""
    return np.ascontiguousarray(image[..., :3])


def to_grayscale(rgb: Array) -> Array:
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)


def to_uint8(image: Array) -> Array:
    """Scale [0, 1] to [0, 255], saturating at both ends."""
    return cv2.convertScaleAbs(np.maximum(image, 0), alpha=255)
