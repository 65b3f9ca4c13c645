"""Keeping values above 1, which linear and HDR images have, through algorithms and models that work on [0, 1].

Where every input has its full range, `ToneCurve` compresses it reversibly. Where a model has clipped its output,
`restore_highlights` recovers the range from an unclipped image of the same scene.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from .arrays import apply_linear_ramp, get_max_channel
from .filters import gaussian_blur
from .geometry import get_size, limit_area
from .morphology import compute_distance_transform, erode_mask, select_components_by_seed
from .progress import check_cancellation
from .push_pull import fill_from_nearest, push_pull_fill
from .resize import resize_image
from .types import Array, BoolMask

# Resampling and VAEs make a clipped image exceed 1 along edges: by these values at most, over squares of these radii.
MAX_OVERSHOOT_BY_RADIUS = {0: 2.0, 1: 1.3, 8: 1.05}
SATURATION_RAMP = 0.93, 0.97  # a VAE returns a clipped value slightly below 1
MIN_BRIGHTENING = 0.1  # above the guide, for a saturated pixel to count as newly painted
BOUNDARY_WIDTH = 8  # pixels around a newly painted area from which its gain is interpolated
GAIN_GRID_RESOLUTION = 128
CHUNK_PIXEL_COUNT = 2**22


def iterate_chunks(images: Array) -> Iterator[tuple[int | slice, ...]]:
    """Yield indices of runs of rows in [..., H, W, C] `images`, checking for cancellation between them."""
    height, width = images.shape[-3:-1]
    row_count = CHUNK_PIXEL_COUNT // width + 1
    for *batch_index, chunk in np.ndindex(*images.shape[:-3], math.ceil(height / row_count)):
        check_cancellation()
        yield *batch_index, slice(chunk * row_count, (chunk + 1) * row_count)


def find_peak(*batches: Array) -> float:
    """Return the largest finite value in any of the [..., H, W, C] `batches`, or 1 if that is larger."""
    peak = 1.0
    for chunk in (images[index] for images in batches for index in iterate_chunks(images)):
        value = float(chunk.max())
        peak = max(peak, value if math.isfinite(value) else float(np.nan_to_num(chunk, posinf=0).max()))
    return peak


def is_unclipped(model_output: Array) -> bool:
    """Return whether [H, W, C] `model_output` exceeds 1 by more, or over a larger area, than overshoot does."""
    peak = find_peak(model_output)
    return any(
        peak > limit and erode_mask(get_max_channel(model_output) > limit, radius, square=True).any()
        for radius, limit in MAX_OVERSHOOT_BY_RADIUS.items()
    )


def clip_highlights(model_output: Array) -> Array:
    """Clip an unclipped output to 1, as the model's input was. Mere overshoot is part of an edge, and is kept."""
    return np.minimum(model_output, 1) if is_unclipped(model_output) else model_output


@dataclass(frozen=True)
class ToneCurve:
    """A logarithmic (mu-law) map of [0, `peak`] onto [0, 1]. It tends to the identity as `peak` tends to 1."""

    peak: float

    def compress(self, images: Array) -> Array:
        """Map the RGB channels of [..., H, W, 3 or 4] `images`. At `peak` 1, return `images` itself."""
        if self.peak == 1:
            return images
        compressed, slope = images.copy(), self.peak - 1
        for rgb in (compressed[index][..., :3] for index in iterate_chunks(images)):
            # torch's log1p and expm1 are five times as fast as NumPy's.
            torch.from_numpy(rgb).clamp_(min=0).mul_(slope).log1p_().div_(math.log1p(slope * self.peak))
        return compressed

    def expand(self, results: Array, originals: Array) -> Array:
        """Invert `compress` on `results`, in place. Unchanged values are copied from `originals`, which broadcast."""
        slope = self.peak - 1
        for index in iterate_chunks(results) if slope else ():
            rgb, original = results[index][..., :3], np.broadcast_to(originals, results.shape)[index][..., :3]
            expanded = torch.from_numpy(rgb * math.log1p(slope * self.peak)).expm1_().div_(slope).numpy()
            rgb[...] = np.where(rgb == self.compress(original), original, expanded)
        return results


def restore_highlights(rgb: Array, guide: Array, min_weight: Array | None = None) -> None:
    """Multiply the saturated pixels of [H, W, 3] `rgb`, in place, by the gain that clipping took from `guide`.

    `guide` is [H, W, 3], unclipped, and 0 where it is unknown. A saturated area that `guide` lacks interpolates its
    gain if it touches one that `guide` has. [H, W] `min_weight` is 1 where the gain applies at any brightness.
    """
    gain, (is_retained, is_new) = np.maximum(guide, 1), np.empty((2, *get_size(rgb)), bool)
    for rows in iterate_chunks(rgb):
        level, guide_level = get_max_channel(rgb[rows]), get_max_channel(guide[rows])
        # The dimmest of the channels that were clipped, so that a red object in front of a bright sky stays red.
        weight = apply_linear_ramp(-get_max_channel(np.where(gain[rows] > 1, -rgb[rows], -1)), *SATURATION_RAMP)
        is_retained[rows] = (weight > 0.5) & (guide_level > 1)
        is_new[rows] = (level > SATURATION_RAMP[0]) & (level > guide_level + MIN_BRIGHTENING)
        weight = weight if min_weight is None else np.maximum(weight, min_weight[rows])
        rgb[rows] *= 1 + (gain[rows] - 1) * weight[..., None]
    if is_new.any() and (is_new := is_new & select_components_by_seed(is_new | is_retained, is_retained, 8)).any():
        gain = interpolate_gain(gain, is_retained & (compute_distance_transform(is_new) < BOUNDARY_WIDTH))
        rgb[is_new] *= 1 + (gain[is_new] - 1) * apply_linear_ramp(rgb[is_new], *SATURATION_RAMP)


def interpolate_gain(gain: Array, valid_mask: BoolMask) -> Array:
    """Extend [H, W, 3] `gain` from the nearest pixels of `valid_mask`. Push-pull alone tends to the global mean."""
    grid_size = limit_area(get_size(gain), GAIN_GRID_RESOLUTION)
    weights = resize_image(valid_mask.astype(np.float32), grid_size)
    means = resize_image(gain * valid_mask[..., None], grid_size) / np.maximum(weights, 1e-12)[..., None]
    coarse = resize_image(gaussian_blur(fill_from_nearest(means, weights > 0), 2), get_size(gain))
    return coarse + push_pull_fill(gain - coarse, valid_mask)
