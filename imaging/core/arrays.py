"""Per-pixel arithmetic over the channel axis, in the forms that NumPy computes fastest."""

import numpy as np

from .opencv import cv2
from .types import Array


def broadcast_to_channels(weight: Array, image: Array) -> Array:
    """Return [H, W] `weight` in the shape of `image`. NumPy's own broadcast is slow over so few channels."""
    return weight if image.ndim == 2 else cv2.merge([weight] * image.shape[2])


def multiply_channels(image: Array, weight: Array) -> Array:
    """Multiply [H, W] or [H, W, C] `image` by [H, W] `weight`."""
    return image * broadcast_to_channels(weight, image)


def sum_channels(rgb: Array) -> Array:
    return rgb @ np.ones(3, np.float32)


def get_max_channel(rgb: Array) -> Array:
    return np.maximum(np.maximum(rgb[..., 0], rgb[..., 1]), rgb[..., 2])


def compute_squared_norm(vectors: Array) -> Array:
    """Return the squared Euclidean norm over the last axis of `vectors`."""
    return np.square(vectors) @ np.ones(vectors.shape[-1], vectors.dtype)


def compute_rms_difference(image_a: Array, image_b: Array) -> Array:
    """Return the [H, W] root mean square over the channels of `image_a - image_b`."""
    return np.sqrt(compute_squared_norm(image_a - image_b) / image_a.shape[-1])


def compute_upper_median(values: Array) -> float:
    """Return the upper median of 1-D `values` by quickselect, without the overhead of `np.median`."""
    return float(np.partition(values, len(values) // 2)[len(values) // 2])


def apply_linear_ramp(values: Array | float, low: float, high: float) -> Array:
    """Map `values` from [`low`, `high`] onto [0, 1], and clip."""
    return np.clip((values - low) / (high - low), 0, 1)
