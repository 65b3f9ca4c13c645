"""Blending a window's estimates by their expected error: propagated pixels, the plate, and the frame's own fill."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...core.arrays import apply_linear_ramp, compute_squared_norm, multiply_channels
from ...core.filters import tent_blur
from ...core.opencv import cv2
from ...core.types import Array, BoolMask
from ...photometric.color_transform import apply_color_transform, fit_color_transform
from .consensus import UNOBSERVED_UNCERTAINTY
from .propagation import Propagated
from .windows import Estimate, Window

# An estimate's weight is the inverse of a product of powers of its error measures. The exponents and scales were
# fitted, by maximizing the mean PSNR of the blend, on real footage with known ground truth.
INTERPOLATION_ERROR_EXPONENT = 0.5
PROPAGATION_SCALE, PATH_ERROR_EXPONENT, PATH_RESIDUAL_EXPONENT, PATH_DEPTH_EXPONENT = 30, 0.65, 0.53, -0.4
PLATE_SCALE, PLATE_RESIDUAL_EXPONENT, PLATE_UNCERTAINTY_EXPONENT = 40, 0.95, 2
ERROR_FLOOR, UNCERTAINTY_FLOOR = 1e-5, 0.1
BLEND_BAND_ERROR = 1e-4  # of a frame's own pixel, for the crossfade in the blend band
ERROR_PER_SQUARED_UNCERTAINTY = 0.003  # converts a plate's uncertainty to a squared error
MAX_SURE_ERROR, MIN_SURE_COVERAGE = 0.004, 0.5
HALF_WEIGHT_SYNTHESIS_RESIDUAL = 0.005  # synthesized texture fades where something else moves along the boundary
# The synthesis only guesses the layout, so its low frequencies move this fraction towards the smooth interpolation.
SHADING_SHRINKAGE, SHADING_RADIUS = 0.3, 2


class WeightedEstimate(NamedTuple):
    estimate: Estimate
    weight: Array


def compute_power(values: Array, exponent: float, floor: float = ERROR_FLOOR) -> Array:
    return cv2.exp(exponent * cv2.log(values + floor))


def weigh_propagated(window: Window, propagated: Propagated) -> WeightedEstimate:
    weight = compute_power(propagated.estimate.error, -PATH_ERROR_EXPONENT) / PROPAGATION_SCALE
    weight *= compute_power(propagated.residual, -PATH_RESIDUAL_EXPONENT)
    weight *= compute_power(np.maximum(window.depth, 1), -PATH_DEPTH_EXPONENT)
    return WeightedEstimate(propagated.estimate, weight)


def match_plate(window: Window, rgb: Array, uncertainty: Array) -> tuple[WeightedEstimate, Array]:
    """Return the rendered plate in the frame's exposure with its weight, and the weight of its synthesized pixels."""
    lattice = np.s_[:: 4 * window.scale, :: 4 * window.scale]
    samples = ~window.hole_mask[lattice] & (uncertainty[lattice] < 1)
    transform = fit_color_transform(rgb[lattice], window.pixels[lattice], samples, with_tone_curve=False)
    coverage = 1 - apply_linear_ramp(uncertainty, UNOBSERVED_UNCERTAINTY - 1.5, UNOBSERVED_UNCERTAINTY - 0.5)
    rgb, residual = window.match_boundary(apply_color_transform(rgb, transform), window.ring_mask)
    weight = compute_power(residual, -PLATE_RESIDUAL_EXPONENT) * coverage / PLATE_SCALE
    weight *= compute_power(uncertainty, -PLATE_UNCERTAINTY_EXPONENT, UNCERTAINTY_FLOOR)
    error = residual + ERROR_PER_SQUARED_UNCERTAINTY * uncertainty * uncertainty
    synthesis_weight = (1 - coverage) / (1 + residual / HALF_WEIGHT_SYNTHESIS_RESIDUAL)
    return WeightedEstimate(Estimate(window.box, rgb, error, coverage), weight), synthesis_weight


def blend_estimates(candidates: Sequence[WeightedEstimate]) -> Estimate:
    """Return the weighted mean of `candidates`. Its error includes their variance about that mean."""
    total_weight = np.sum([weight for _, weight in candidates], 0)
    box = candidates[0].estimate.box
    rgb, (error, coverage) = np.zeros((*box.size, 3), np.float32), np.zeros((2, *box.size), np.float32)
    for estimate, weight in candidates:
        weight = weight / total_weight
        rgb += multiply_channels(estimate.rgb, weight)
        error += weight * (estimate.error + compute_squared_norm(estimate.rgb) / 3)
        coverage += weight * estimate.coverage
    return Estimate(box, rgb, error - compute_squared_norm(rgb) / 3, coverage)


def add_synthesis(window: Window, fused: Estimate, synthesis: Array, weight: Array) -> Array:
    """Return `fused.rgb` with `synthesis` over its unobserved fraction: all of the texture, and most of the shading."""
    weight = weight * (1 - fused.coverage)
    if not weight.any():
        return fused.rgb
    difference = synthesis - fused.rgb
    difference -= SHADING_SHRINKAGE * tent_blur(difference, SHADING_RADIUS * window.scale)
    return fused.rgb + multiply_channels(difference, weight)


def fuse_window(
    window: Window, propagated: Sequence[Propagated], plate: tuple[Array, Array] | None
) -> tuple[Array, BoolMask]:
    """Return RGB and the low-confidence mask over `window.box`. `plate` is the rendered RGB and uncertainty."""
    own = window.interpolation
    own_error = np.where(window.hole_mask, own.error, BLEND_BAND_ERROR)
    candidates = [WeightedEstimate(own, compute_power(own_error, -INTERPOLATION_ERROR_EXPONENT))]
    candidates += [weigh_propagated(window, result) for result in propagated]
    if plate is None:
        fused = blend_estimates(candidates)
        rgb = fused.rgb
    else:
        matched, synthesis_weight = match_plate(window, *plate)
        for estimate, weight in candidates[1:]:  # a propagated interpolation must not blur what the plate shows
            weight *= 1 - (1 - estimate.coverage) * matched.estimate.coverage
        fused = blend_estimates([*candidates, matched])
        rgb = add_synthesis(window, fused, matched.estimate.rgb, synthesis_weight)
    radius = 2 * window.scale
    is_inaccurate = cv2.blur(fused.error, (2 * radius + 1,) * 2) > MAX_SURE_ERROR
    return rgb.clip(0, 1), window.hole_mask & (is_inaccurate | (fused.coverage < MIN_SURE_COVERAGE))
