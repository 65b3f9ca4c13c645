"""Undoing the center crop to whole latent pixels that a second VAE Encode takes of an upscaled canvas."""

import itertools

import numpy as np

from .geometry import Box, Size, get_size
from .placement import Placement, pad_to_panel
from .transforms import get_resize_matrix, transform_points
from .types import Array, BoolMask
from .warp import sample_bilinear

MAX_CROPPED_PIXELS = 31  # per axis
MAX_SAMPLE_COUNT = 20_000


def list_uncropped_sizes(size: Size, canvas_size: Size) -> list[Size]:
    """Return the scaled copies of `canvas_size` that VAE Encode could have cropped to `size`, smallest first."""
    lengths = (range(length, length + 1 + MAX_CROPPED_PIXELS * (length % 2 == 0)) for length in size)
    candidates = [size] if size == canvas_size else map(Size._make, itertools.product(*lengths))
    return [candidate for candidate in candidates if candidate.has_same_aspect_ratio(canvas_size)]


def undo_vae_crop(result: Array, canvas: Array, valid_mask: BoolMask) -> Array:
    """Pad `result` back to a scaled copy of `canvas`: the candidate that matches it best inside `valid_mask`."""
    size, sizes = get_size(result), list_uncropped_sizes(get_size(result), get_size(canvas))
    rows, columns = (axis[:: 1 + len(axis) // MAX_SAMPLE_COUNT] for axis in valid_mask.nonzero())
    result, points = np.ascontiguousarray(result), np.c_[columns, rows].astype(np.float32)

    def compute_error(uncropped_size: Size) -> float:
        crop = Box.from_centered_size(size, uncropped_size)
        positions = transform_points(get_resize_matrix(get_size(canvas), uncropped_size), points)
        positions -= (crop.left, crop.top)
        errors = sample_bilinear(result, positions[None])[0] - canvas[rows, columns]
        return float(np.abs(errors - errors.mean(0)).sum())

    # The smallest size is the likeliest, so another must fit clearly better.
    best = min(sizes, key=lambda s: compute_error(s) * (0.9 if s == sizes[0] else 1)) if len(points) else sizes[0]
    return pad_to_panel(result, Placement(size, Box.from_size(size), Box.from_centered_size(size, best), best))
