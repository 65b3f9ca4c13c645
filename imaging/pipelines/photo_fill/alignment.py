"""Plane-plus-parallax alignment of a reference to a context window. Each plane of a reference gives one layer."""

from dataclasses import dataclass, replace

import numpy as np

from ...core.arrays import compute_rms_difference
from ...core.geometry import Box
from ...core.masked_image import MaskedArray, MaskedImage, remap_masked_image, warp_masked_image
from ...core.opencv import cv2
from ...core.transforms import create_pixel_grid, transform_points
from ...core.types import Array
from ...core.warp import sample_bilinear, warp_by_flow
from ...photometric.color_transform import apply_color_transform, fit_color_transform
from ...photometric.seam_offset import apply_membrane_offset
from ...registration.context_window import ContextWindow
from ...registration.features import Matches
from ...registration.flow_interpolation import interpolate_edge_aware, interpolate_flow
from ...registration.homography import fit_homography
from ...registration.optical_flow import compute_cauchy_weight, estimate_flow_with_confidence, invert_flow

CORRESPONDENCE_COUNT = 600
MIN_CONFIDENT_PIXELS = 10
HALF_WEIGHT_PARALLAX = 8  # pixels; down-weighting flow far from the plane keeps lines straight


@dataclass(frozen=True, eq=False)
class AlignedReference:
    """One layer. Every map has the size of the context window."""

    reference: MaskedImage
    homography: Array  # from window pixel + `flow` to the reference
    flow: Array
    color_transform: Array  # from the reference's colors to the target's
    warped: MaskedArray  # the reference, warped and color-matched
    boundary_error: Array  # the RMS error around the region, interpolated inwards along the reference's edges
    flow_variance: Array
    measured_flow: Array  # before interpolation, so valid only outside the region
    flow_confidence: Array  # of `measured_flow`
    agreement: float  # the fraction of the boundary's texture that the reference matches

    def sample_reference(self, points: Array) -> MaskedArray:
        """Sample the full-resolution reference at [H, W, 2] `points` of the window, in the target's colors."""
        rgb, valid_mask = remap_masked_image(
            self.reference, transform_points(self.homography, points + sample_bilinear(self.flow, points))
        )
        return MaskedArray(apply_color_transform(rgb, self.color_transform), valid_mask)

    def compose_with_flow(self, flow: Array) -> "AlignedReference":
        """Return the layer whose pixel p is this layer's pixel p + `flow`(p)."""
        warped = MaskedArray(warp_by_flow(self.warped.rgb, flow), warp_by_flow(self.warped.valid_mask, flow) > 0.5)
        return replace(self, flow=flow + warp_by_flow(self.flow, flow), warped=warped)


def measure_residual_flow(
    window: ContextWindow, reference: MaskedImage, homography: Array, fine: bool
) -> tuple[MaskedArray, Array, Array]:
    """Return `reference` rectified by `homography`, its optical flow to `window`, and that flow's confidence."""
    rgb, valid_mask = warp_masked_image(reference, homography, window.size)
    overlap_mask = window.valid_mask & valid_mask
    rgb = apply_color_transform(rgb, fit_color_transform(rgb, window.rgb, window.boundary_weight * overlap_mask))
    # Each image's invalid pixels are copied from the other, or the flow would follow the masks' outlines.
    cv2.copyTo(window.rgb, (~valid_mask).view(np.uint8), rgb)
    target = apply_membrane_offset(rgb, window.rgb, overlap_mask, 4)
    cv2.copyTo(window.rgb, window.valid_mask.view(np.uint8), target)
    flow, confidence = estimate_flow_with_confidence(rgb, target, fine)
    return MaskedArray(rgb, valid_mask), flow, confidence * compute_flow_validity(window, flow) * valid_mask


def compute_flow_validity(window: ContextWindow, flow: Array) -> Array:
    """Return [H, W] weights that are 1 where `flow` ends on a valid pixel inside `window`."""
    validity = window.valid_mask.astype(np.float32)
    validity[[0, -1]] = validity[:, [0, -1]] = 0
    return warp_by_flow(validity, flow)


def refine_homography(window: ContextWindow, reference: MaskedImage, homography: Array) -> Array:
    """Refit `homography` to dense flow near the region's boundary, by systematic sampling of confident pixels."""
    _, flow, confidence = measure_residual_flow(window, reference, homography, fine=False)
    if confidence.sum() < MIN_CONFIDENT_PIXELS:
        return homography
    weights = confidence * np.sqrt(window.boundary_weight) * compute_cauchy_weight(flow, HALF_WEIGHT_PARALLAX) ** 2
    cumulative = np.cumsum(weights, dtype=np.float64)
    indices = np.searchsorted(cumulative, np.linspace(0, cumulative[-1], CORRESPONDENCE_COUNT, endpoint=False))
    points = create_pixel_grid(window.size).reshape(-1, 2)[indices]
    correction = fit_homography(Matches(points + flow.reshape(-1, 2)[indices], points), Box.from_size(window.size), 1.5)
    return homography if correction is None else homography @ correction


def estimate_parallax_flow(
    window: ContextWindow, rectified: MaskedArray, measured_flow: Array, confidence: Array
) -> tuple[Array, Array]:
    """Interpolate `measured_flow` over all of `rectified`. Return the flow to `window`, and its variance."""
    weight = confidence * compute_cauchy_weight(measured_flow, HALF_WEIGHT_PARALLAX)
    flow, variance = interpolate_flow(measured_flow, weight, rectified.rgb)
    # A second pass without the outliers makes two depths meet in a step and not in a ramp.
    weight = weight * compute_cauchy_weight(measured_flow - flow, 1) ** 2
    flow, _ = interpolate_flow(measured_flow, weight, rectified.rgb)
    error_weight = window.boundary_weight * rectified.valid_mask * compute_flow_validity(window, flow)
    planar_error, flow_error = (
        (np.minimum(compute_rms_difference(rectified.rgb, target), 0.1) * error_weight).sum()
        for target in (window.rgb, warp_by_flow(window.rgb, flow))
    )
    # If the homography alone fits as well, the flow is noise.
    return np.zeros_like(flow) if planar_error < 1.05 * flow_error else flow, variance


def align_reference(window: ContextWindow, reference: MaskedImage, homography: Array) -> AlignedReference:
    """Align `reference` to `window`, starting from `homography`, which maps the full target to the reference.

    Flow is interpolated on the reference's grid, where the region's content is visible and its edges separate depths.
    """
    homography = refine_homography(window, reference, homography @ window.window_to_image)
    rectified, measured_flow, confidence = measure_residual_flow(window, reference, homography, fine=True)
    forward_flow, variance = estimate_parallax_flow(window, rectified, measured_flow, confidence)
    flow = invert_flow(forward_flow)
    error = interpolate_edge_aware(
        compute_rms_difference(rectified.rgb, warp_by_flow(window.rgb, forward_flow)),
        compute_flow_validity(window, forward_flow) * rectified.valid_mask,
        rectified.rgb,
    )
    rgb, valid_mask = remap_masked_image(reference, transform_points(homography, create_pixel_grid(window.size) + flow))
    color_transform = fit_color_transform(rgb, window.rgb, window.boundary_weight * valid_mask)
    warped = MaskedArray(apply_color_transform(rgb, color_transform), valid_mask)
    error, variance, measured_flow, confidence = (
        warp_by_flow(values, flow) for values in (error, variance, -measured_flow, confidence)
    )
    agreement = float(
        ((window.boundary_weight * confidence).sum() + 1)
        / ((window.boundary_weight * window.texture_weight * valid_mask).sum() + 1)
    )
    return AlignedReference(
        reference, homography, flow, color_transform, warped, error, variance, measured_flow, confidence, agreement
    )
