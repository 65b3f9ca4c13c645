"""Relighting a subject by a low-frequency gain, which preserves its lettering and edges."""

import numpy as np

from ...core.arrays import apply_linear_ramp, compute_squared_norm
from ...core.filters import gaussian_blur
from ...core.opencv import cv2
from ...core.types import Array, BoolMask
from .log_domain import apply_masked_tent_blur, fill_nearest_then_push_pull, to_log_rgb

MEDIAN_RADIUS_FRACTION = 1 / 14  # of the subject's length; a thinner stroke is not illumination
LEVELS_PER_LOG_UNIT = 90  # OpenCV's wide median filter takes uint8 only
MAX_AMBIENT_LOG_GAIN = 0.4
RELIGHT_RAMP = 0.03, 0.06  # RMS log gain; a model that changed the subject by less did not relight it
WHITE_PATCH_QUANTILE = 0.97
WHITE_LEVEL = 0.9


def estimate_model_illumination(canvas: Array, result: Array, interior: BoolMask, subject_length: float) -> Array:
    """Return the [H, W, 3] log gain from `canvas` to `result` in the subject's `interior`, extrapolated beyond it.

    A median filter preserves the edge between two faces, and rejects resynthesized lettering.
    """
    change = to_log_rgb(result) - to_log_rgb(canvas)
    exterior = fill_nearest_then_push_pull(apply_masked_tent_blur(change, interior, subject_length / 60), interior)
    levels = np.rint(128 + LEVELS_PER_LOG_UNIT * np.where(interior[..., None], change, exterior)).clip(0, 255)
    median = cv2.medianBlur(levels.astype(np.uint8), 2 * min(round(MEDIAN_RADIUS_FRACTION * subject_length), 100) + 3)
    return gaussian_blur((median.astype(np.float32) - 128) / LEVELS_PER_LOG_UNIT, 0.5 + subject_length / 200)


def estimate_white_patch_illuminant(image: Array) -> Array:
    """Return a [3] log gain by the white-patch assumption: the brightest pixels of `image` show the illuminant."""
    stride = 1 + max(image.shape[:2]) // 256
    colors = np.nan_to_num(image[::stride, ::stride, :3].reshape(-1, 3))
    intensity = colors.mean(1)
    white = to_log_rgb(colors[intensity >= np.quantile(intensity, WHITE_PATCH_QUANTILE)].mean(0))
    # A dark or colored image may show dark or colored surfaces, so only a fraction is attributed to the illuminant.
    return ((white - white.max()) / 2 + min(0, white.max() - np.log(WHITE_LEVEL)) / 4).clip(-MAX_AMBIENT_LOG_GAIN, 0)


def estimate_subject_illumination(
    background: Array, canvas: Array, result: Array, interior: BoolMask, subject_length: float
) -> Array:
    """Return an [H, W, 3] log gain: the model's if `result` relights the subject, and otherwise `background`'s."""
    log_gain = (
        estimate_model_illumination(canvas, result, interior, subject_length)
        if interior.any()
        else np.zeros_like(canvas)
    )
    rms = np.sqrt(compute_squared_norm(log_gain[interior]).sum() / (3 * interior.sum() + 1))
    weight = float(apply_linear_ramp(rms, *RELIGHT_RAMP))
    return (weight * log_gain + (1 - weight) * estimate_white_patch_illuminant(background)).astype(np.float32)


def apply_gain_with_rolloff(rgb: Array, gain: Array, peak: float) -> Array:
    """Multiply `rgb` by `gain` with a soft shoulder towards `peak`, since clipping would erase pale lettering."""
    # Fourth powers and roots by squares and square roots, which NumPy computes much faster.
    excess = np.maximum(np.square(np.square(gain)) - 1, 0) * np.square(np.square(rgb / peak))
    return rgb * gain / np.sqrt(np.sqrt(1 + excess))
