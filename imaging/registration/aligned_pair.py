"""Undoing an editing model's drift: the unrequested zoom, shift and color cast that it gives a whole image."""

from dataclasses import dataclass

import numpy as np

from ..core.arrays import compute_squared_norm
from ..core.compositing import alpha_blend
from ..core.conversion import to_rgb_array
from ..core.filters import gaussian_blur
from ..core.geometry import Size, get_size, limit_area
from ..core.morphology import compute_distance_transform
from ..core.push_pull import push_pull_fill
from ..core.resize import resize_image, resize_mask_any
from ..core.types import Array, BoolMask
from ..photometric.color_correction import apply_color_correction, fit_color_correction
from .global_registration import Registration, register_images

COMPARISON_RESOLUTION = 640  # images are compared at about this many pixels squared
OFFSET_BLOCK_SIZE = 12  # pixels at that resolution; large enough to average out resynthesized texture
MAX_SHADING_OFFSET = 0.04  # RMS; a larger residual is part of the edit
MIN_VALID_FRACTION = 0.3  # of the image, for a color correction to apply to all of it


@dataclass(frozen=True, eq=False)
class AlignedPair:
    """An original, and the result warped onto it, as RGB at the comparison resolution."""

    registration: Registration
    original: Array
    result: Array
    overlap_mask: BoolMask  # outside it, `result` is reflected padding

    @property
    def size(self) -> Size:
        return get_size(self.original)

    def remove_color_drift(self, aligned: Array, valid_mask: BoolMask, block_size: int = OFFSET_BLOCK_SIZE) -> Array:
        """Match `aligned`, the warped result at any size, to the colors of the original inside `valid_mask`.

        The residual of a global correction is averaged over blocks of `block_size`, and interpolated by push-pull.
        """
        valid_mask = valid_mask & self.overlap_mask
        if (correction := fit_color_correction(self.original, self.result, valid_mask)) is None:
            return aligned
        shading = self.original - apply_color_correction(self.result, correction)
        valid_mask &= compute_squared_norm(gaussian_blur(shading, 2)) < 3 * MAX_SHADING_OFFSET**2
        corrected = apply_color_correction(aligned, correction) + resize_image(
            push_pull_fill(shading, valid_mask, block_size), get_size(aligned)
        )
        if (valid_fraction := float(valid_mask.mean())) >= MIN_VALID_FRACTION:
            return corrected
        # A small area does not determine the colors far from it, so the correction decays with distance.
        proximity = np.exp(-compute_distance_transform(valid_mask) / (2 * block_size))
        weight = np.maximum(proximity, 2 * valid_fraction / MIN_VALID_FRACTION - 1)
        return alpha_blend(aligned, corrected, resize_image(weight, get_size(aligned)))


def align_pair(original: Array, result: Array, ignored_mask: Array | None = None) -> AlignedPair:
    """Register RGB `result` to RGB or RGBA `original`, without the pixels where `ignored_mask` is above 0."""
    return build_aligned_pair(register_images(original, result, ignored_mask), original, result)


def build_aligned_pair(registration: Registration, original: Array, result: Array) -> AlignedPair:
    size = limit_area(registration.shared_size, COMPARISON_RESOLUTION)
    original, result = to_rgb_array(resize_image(original, size)), registration.warp_to_original(result, size)
    return AlignedPair(registration, original, result, registration.compute_overlap_mask(size))


def undo_drift(result: Array, original: Array, ignored_mask: Array | None = None, size: Size | None = None) -> Array:
    """Return RGB `result`, of any size, in the geometry and colors of `original`, at its size or `size`.

    `ignored_mask` covers `original` at any resolution, and is above 0 where the two are meant to differ.
    A result that cannot be registered is assumed to be a resized or center-cropped copy.
    """
    pair = align_pair(to_rgb_array(original), result, ignored_mask)
    valid_mask = pair.overlap_mask if ignored_mask is None else ~resize_mask_any(ignored_mask, pair.size)
    aligned = pair.registration.warp_to_original(result, size or get_size(original))
    return pair.remove_color_drift(aligned, valid_mask).clip(0, 1)
