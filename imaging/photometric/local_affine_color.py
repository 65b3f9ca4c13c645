"""A locally affine color model, which carries a change of light or color onto the original's full-resolution detail."""

from typing import NamedTuple

import numpy as np

from ..core.arrays import apply_linear_ramp, compute_squared_norm, sum_channels
from ..core.compositing import alpha_blend
from ..core.filters import MIN_CONTRAST, apply_difference_of_gaussians, gaussian_blur
from ..core.push_pull import push_pull_fill
from ..core.types import Array, BoolMask

BASE_SIGMA = 1.2  # pixels; lower frequencies come from the result, and higher ones from the original
WINDOW_SIGMA = 3
COARSE_SCALE = 2.5  # multiplies both sigmas, for texture that the editor resynthesized
MAX_GAIN = 4
VARIANCE_EPSILON = (MIN_CONTRAST / 4) ** 2


class LocalAffineModel(NamedTuple):
    """Where [H, W] `confidence` is 1, the result is `gain * original + offset`. Those two are [H, W, 3]."""

    gain: Array
    offset: Array
    confidence: Array


def fit_local_affine_model(
    original: Array, result: Array, valid_mask: BoolMask, scale: float = 1
) -> tuple[LocalAffineModel, float]:
    """Regress `result` on `original` in a window around each pixel, as the guided filter does (He et al., 2010).

    Return the model, and the fraction of the edges inside `valid_mask` that it explains. `scale` multiplies all sigmas.
    """
    x, y = (apply_difference_of_gaussians(image, 0.8 * scale) for image in (original, result))
    variance_x, variance_y, covariance = (gaussian_blur(p, WINDOW_SIGMA * scale) for p in (x * x, y * y, x * y))
    explained_variance = sum_channels(covariance**2 / (variance_x + VARIANCE_EPSILON / 8))
    r_squared = explained_variance / (sum_channels(variance_y) + VARIANCE_EPSILON / 2)
    # A flat area is no evidence, so its fit quality is interpolated from the edges around it.
    has_edges = valid_mask & (sum_channels(np.maximum(variance_x, variance_y)) > 6 * VARIANCE_EPSILON)
    quality = apply_linear_ramp(r_squared, 0.45, 0.7)

    base_x, base_y = (gaussian_blur(image, BASE_SIGMA * scale) for image in (original, result))
    mean_ratio = np.minimum(gaussian_blur((base_y + 0.05) / (np.abs(base_x) + 0.05), WINDOW_SIGMA * scale), 2)
    slope = (covariance + VARIANCE_EPSILON * mean_ratio) / (variance_x + VARIANCE_EPSILON)
    # Dividing by the correlation undoes the attenuation of resynthesized texture.
    gain = np.clip(slope / np.sqrt(np.clip(r_squared, 0.7, 1))[..., None], -MAX_GAIN, MAX_GAIN)
    offset = base_y - gain * base_x
    # The model cannot produce an edge that the original lacks, such as a new shadow's.
    residual = gaussian_blur(gain * original + offset - result, 0.7 * scale)
    error = np.sqrt(gaussian_blur(compute_squared_norm(residual), scale))
    new_edge = apply_linear_ramp(error / (MIN_CONTRAST + np.sqrt(sum_channels(variance_y))), 0.6, 1.2)
    confidence = gaussian_blur(push_pull_fill(quality, has_edges), WINDOW_SIGMA * scale / 2) * (1 - new_edge)
    return LocalAffineModel(gain, offset, confidence), float(quality[has_edges].sum()) / max(int(has_edges.sum()), 1)


def blend_in_coarse_model(
    fine: LocalAffineModel, original: Array, result: Array, valid_mask: BoolMask
) -> LocalAffineModel:
    """Use a model at `COARSE_SCALE` where `fine` does not fit and `result` has no more texture than it predicts."""
    coarse = fit_local_affine_model(original, result, valid_mask, COARSE_SCALE)[0]
    predicted_energy, actual_energy = (
        gaussian_blur(compute_squared_norm(apply_difference_of_gaussians(image, 0.8)), WINDOW_SIGMA)
        for image in (coarse.gain * original + coarse.offset, result)
    )
    new_texture = apply_linear_ramp(actual_energy / (predicted_energy + 3 * VARIANCE_EPSILON), 1.5, 3)
    added_confidence = (1 - fine.confidence) * coarse.confidence * (1 - new_texture)
    confidence = fine.confidence + added_confidence
    weight = added_confidence / np.maximum(confidence, 1e-6)
    return LocalAffineModel(
        alpha_blend(fine.gain, coarse.gain, weight), alpha_blend(fine.offset, coarse.offset, weight), confidence
    )


def extrapolate_local_model(
    model: LocalAffineModel, original: Array, result: Array, valid_mask: BoolMask
) -> LocalAffineModel:
    """Extend `model` by push-pull interpolation beyond `valid_mask`, the area that `result` covers."""
    gain = push_pull_fill(model.gain, valid_mask, 8)
    offset = push_pull_fill(gaussian_blur(result - gain * original, BASE_SIGMA), valid_mask)
    # Out there `result` is a reflection of its border, so a partial confidence would show a double image.
    confidence = apply_linear_ramp(push_pull_fill(model.confidence, valid_mask, 32), 0.35, 0.5)
    return LocalAffineModel(
        np.where(valid_mask[..., None], model.gain, gain),
        np.where(valid_mask[..., None], model.offset, offset),
        np.where(valid_mask, model.confidence, confidence),
    )
