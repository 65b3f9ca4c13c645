"""Parallax inside the region, transferred to the target from the optical flow between two references."""

from collections.abc import Sequence

import numpy as np

from ...core.arrays import compute_squared_norm, multiply_channels
from ...core.filters import apply_normalized_convolution, gaussian_blur
from ...core.geometry import get_size
from ...core.opencv import cv2
from ...core.transforms import create_pixel_grid
from ...core.types import Array
from ...core.warp import warp_by_flow
from ...registration.optical_flow import compute_cauchy_weight, estimate_flow_with_confidence, invert_flow
from .alignment import AlignedReference

REGULARIZATION_WEIGHT = 0.001  # of zero flow, where a fully confident measurement has weight 1
MIN_AGREEMENT_RATIO = 0.4  # to the first reference's, for a reference to count in full
SMOOTHING_SIGMA = 3  # window pixels
FLOW_VARIANCE_FLOOR = 0.02  # square pixels; the variance of well-measured flow


def fit_parallax_ratio(first: AlignedReference, second: AlignedReference) -> tuple[Array, float, float]:
    """Regress the parallax of `first` to the target on its parallax to `second`, by reweighted least squares.

    Both are proportional to projective depth, so a fit around the region holds inside it too. Return the 2x2 ratio,
    the fraction of the variance that it leaves unexplained, and the RMS parallax between the layers in pixels.
    """
    weight = (first.flow_confidence * second.flow_confidence)[::3, ::3].ravel().astype(np.float64)
    x, y = (create_pixel_grid(get_size(first.flow))[::3, ::3].reshape(-1, 2) / max(first.flow.shape) - 0.5).T
    first_flow, second_flow = (layer.measured_flow[::3, ::3].reshape(-1, 2) for layer in (first, second))
    # The two layers lie on different planes, which differ by a nearly quadratic flow.
    basis = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], 1)
    flows = np.c_[first_flow, second_flow - first_flow]
    for _ in range(4):
        weight /= weight.sum() + 1e-9
        weighted = basis.T * weight
        parallax = flows - basis @ np.linalg.solve(weighted @ basis + 1e-9 * np.eye(6), weighted @ flows)
        moments, ridge = (parallax.T * weight) @ parallax, FLOW_VARIANCE_FLOOR * np.eye(2)
        # Without parallax to fit, the ridge places the target halfway between the two layers.
        ratio = np.linalg.solve(moments[2:, 2:] + ridge, moments[2:, :2] - ridge / 2)
        squared_errors = compute_squared_norm(parallax[:, :2] - parallax[:, 2:] @ ratio)
        residual_variance = float(weight @ squared_errors)
        weight /= 1 + squared_errors / (4 * residual_variance + FLOW_VARIANCE_FLOOR)
    return (
        ratio.T,
        (residual_variance + FLOW_VARIANCE_FLOOR) / (np.trace(moments[:2, :2]) + FLOW_VARIANCE_FLOOR),
        float(np.trace(moments[2:, 2:])) ** 0.5,
    )


def triangulate_references(layers: Sequence[AlignedReference]) -> list[AlignedReference]:
    """Correct the flow of `layers`, each of a different reference, by the parallax between the first and the rest."""
    first, *other_layers = layers
    if not other_layers:
        return [first]
    parallax_sum, weight_sum = np.zeros_like(first.flow, np.float32), np.zeros(get_size(first.flow), np.float32)
    relative_flows = []
    for layer in other_layers:
        flow, weight = estimate_flow_with_confidence(first.warped.rgb, layer.warped.rgb)
        weight = weight * first.warped.valid_mask * warp_by_flow(layer.warped.valid_mask, flow)
        ratio, unexplained_variance, rms_parallax = fit_parallax_ratio(first, layer)
        # Far more parallax than the context has indicates a false match, as at the edge of an occluder.
        weight = weight * compute_cauchy_weight(flow, 5.5 * rms_parallax + 0.3) ** 2
        flow = apply_normalized_convolution(flow, weight, SMOOTHING_SIGMA, epsilon=REGULARIZATION_WEIGHT)
        support = gaussian_blur(weight, SMOOTHING_SIGMA)
        relative_flows.append((flow, support / (support + 10 * REGULARIZATION_WEIGHT)))
        # A reference that matches the boundary far worse than the first would bend the first's correct alignment.
        reliability = min(layer.agreement / (MIN_AGREEMENT_RATIO * first.agreement), 1) ** 8
        weight = support * np.float32(0.1 * reliability / (unexplained_variance + 0.05))
        parallax_sum += multiply_channels(cv2.transform(flow, ratio), weight)
        weight_sum += weight
    parallax = multiply_channels(parallax_sum, 1 / (weight_sum + 1e-12))
    parallax = apply_normalized_convolution(parallax, weight_sum, SMOOTHING_SIGMA, epsilon=REGULARIZATION_WEIGHT)
    correction = invert_flow(-parallax)
    # Where a layer has no confident flow from the first, it keeps its own alignment.
    corrected_layers = (
        layer.compose_with_flow(multiply_channels(correction + warp_by_flow(flow, correction), confidence))
        for layer, (flow, confidence) in zip(other_layers, relative_flows, strict=True)
    )
    return [first.compose_with_flow(correction), *corrected_layers]
