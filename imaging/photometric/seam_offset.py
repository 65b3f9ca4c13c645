"""Hiding a seam by a smooth additive offset: a membrane interpolation of the color difference along it."""

import numpy as np
from scipy import ndimage

from ..core.arrays import compute_rms_difference, compute_upper_median
from ..core.borders import find_content_box
from ..core.geometry import Box, get_size
from ..core.progress import check_cancellation
from ..core.push_pull import push_pull_fill
from ..core.resize import resize_antialiased
from ..core.types import Array, BoolMask

ERROR_TOLERANCE = 0.03
BOUNDARY_MARGIN = 12  # pixels outside a region on which its fill is matched to the target
OFFSET_BLOCK_SIZE = 16  # pixels; large enough to average out the texture that a VAE loses


def compute_excess_error(error: Array, valid_mask: BoolMask) -> Array:
    """Return [H, W] `error` less what noise and misalignment explain: 8 medians in `valid_mask`, plus a tolerance."""
    samples = error[::3, ::3][valid_mask[::3, ::3]]
    return error - (8 * compute_upper_median(samples) if len(samples) else 0) - ERROR_TOLERANCE


def compute_membrane_offset(
    fill: Array,
    target: Array,
    valid_mask: BoolMask,
    block_size: int,
    outlier_threshold: float = 0.05,
    relaxation_steps: int = 0,
) -> Array:
    """Interpolate `target - fill` from `valid_mask` inwards: the membrane of Poisson image editing, by push-pull.

    Differences more than `outlier_threshold` above the typical one are left out, or an occluder would tint the fill.
    """
    excess = compute_excess_error(compute_rms_difference(fill, target), valid_mask)
    inliers = valid_mask & (excess < outlier_threshold - ERROR_TOLERANCE)
    return push_pull_fill(target - fill, inliers, block_size, relaxation_steps)


def apply_membrane_offset(fill: Array, target: Array, valid_mask: BoolMask, block_size: int) -> Array:
    return fill + compute_membrane_offset(fill, target, valid_mask, block_size)


def remove_color_offset(result: Array, original: Array, valid_mask: BoolMask) -> Array:
    """Subtract the membrane interpolation of a model's color shift in `valid_mask`, with no outlier rejection.

    `result` may be an upscaled copy. `valid_mask` has the size of `original`.
    """
    offset = push_pull_fill(resize_antialiased(result, get_size(original)) - original, valid_mask, OFFSET_BLOCK_SIZE)
    return result - resize_antialiased(offset, get_size(result), "bilinear")


def blend_seam(image: Array, box: Box, width: int, peak: float) -> None:
    """Remove the step at each edge of `box` by an offset that decays over `width` pixels outside it, in place.

    The step is measured against the content of `box`, and not a stray line on its border. Output is in [0, `peak`].
    """
    rows, columns = box.slices
    content_rows, content_columns = find_content_box(image[box.slices]).translate(box.top, box.left).slices
    axes = (image[rows].swapaxes(0, 1), columns, content_columns), (image[:, columns], rows, content_rows)
    for lines, span, content in axes:
        for edge, outside in ((content.start, lines[: span.start][::-1]), (content.stop - 1, lines[span.stop :])):
            if not len(outside := outside[:width]):
                continue
            step = lines[edge] - outside[0]
            # Upscaling has spread the model output's own step over its first two pixels.
            slopes = ndimage.uniform_filter1d(outside[0] - outside[: 2 + width // 8], 2 * width + 1, axis=1)
            for distance, line in enumerate(outside):
                check_cancellation()
                # The kernel widens with distance, or texture along the edge would be drawn out into streaks.
                offset = (
                    ndimage.uniform_filter1d(step, 2 * distance + 3, axis=0) + slopes[min(distance, len(slopes) - 1)]
                )
                np.clip(line + offset * (1 - distance / width) ** 2, 0, peak, out=line)
