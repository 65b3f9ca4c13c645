"""Smooth interpolation of valid pixels over invalid ones."""

import math

import numpy as np
import torch
from scipy import ndimage

from .arrays import broadcast_to_channels
from .conversion import to_array
from .geometry import Size, get_size
from .opencv import cv2
from .resize import resize_image
from .types import Array, BoolMask


def push_pull_fill(values: Array, weight: Array, block_size: int = 1, relaxation_steps: int = 0) -> Array:
    """Interpolate [H, W] or [H, W, C] `values` from where [H, W] `weight` is 1, by push-pull (Gortler et al., 1996).

    Values are first averaged over blocks of `block_size` pixels. Each of `relaxation_steps` is a Jacobi iteration per
    level towards the harmonic solution, which has no gradient discontinuity at the valid pixels. C is at most 4.
    """
    pyramid: list[tuple[Array, Array]] = []
    sums: Array = cv2.copyTo(values.astype(np.float32, copy=False), (weight > 0).view(np.uint8))
    weights: Array = weight.astype(np.float32)
    while not pyramid or weights.size > 1:
        factor = 2 if pyramid else block_size
        size = Size(*(math.ceil(length / factor) for length in weights.shape))
        padding = 0, -len(weights) % factor, 0, -weights.shape[1] % factor
        sums, weights = (
            resize_image(cv2.copyMakeBorder(level, *padding, cv2.BORDER_REFLECT), size) for level in (sums, weights)
        )
        pyramid.append((sums, weights))
    filled = sums / max(weights.item(), 1e-12)
    for sums, weights in reversed(pyramid):
        missing_weight = broadcast_to_channels(1 - weights, sums)
        filled = sums + resize_image(filled, get_size(weights)) * missing_weight
        for _ in range(relaxation_steps):
            filled = sums + cv2.blur(filled, (3, 3)) * missing_weight
    return resize_image(filled, get_size(values)).reshape(values.shape)


def push_pull_fill_batch(values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Apply `push_pull_fill` to [B, H, W, C] `values`, which may be latents of any C. [B, H, W] `weights` broadcast."""
    filled = [
        np.dstack([push_pull_fill(item[..., start : start + 4], weight) for start in range(0, item.shape[-1], 4)])
        for item, weight in zip(to_array(values), to_array(weights.expand(len(values), -1, -1)), strict=True)
    ]
    return torch.from_numpy(np.stack(filled)).to(values)


def fill_invalid_pixels(values: Array, valid_mask: BoolMask, block_size: int) -> Array:
    """Return `values` inside `valid_mask`, and their relaxed push-pull interpolation outside it."""
    if valid_mask.all():
        return values
    return cv2.copyTo(values, valid_mask.view(np.uint8), push_pull_fill(values, valid_mask, block_size, 3))


def fill_from_nearest(values: Array, valid_mask: BoolMask) -> Array:
    """Give each pixel the value of the nearest pixel of `valid_mask`, by an exact Euclidean distance transform."""
    return values[*ndimage.distance_transform_edt(~valid_mask, return_distances=False, return_indices=True)]
