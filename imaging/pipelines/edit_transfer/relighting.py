"""Deciding where an edit is a change of light or color, which can keep the original's full-resolution detail."""

from ...core.arrays import apply_linear_ramp, compute_squared_norm
from ...core.filters import MIN_CONTRAST, gaussian_blur
from ...core.morphology import compute_distance_transform, dilate_mask, erode_mask
from ...core.types import Array, BoolMask
from ...photometric.local_affine_color import (
    WINDOW_SIGMA,
    LocalAffineModel,
    blend_in_coarse_model,
    extrapolate_local_model,
    fit_local_affine_model,
)
from .edit_mask import EditMask

# Fractions of the image's edges that the local affine color model explains.
MAX_RESTYLE_EDGE_FRACTION, MIN_RELIGHT_EDGE_FRACTION = 0.3, 0.45


def detect_broad_changes(original: Array, result: Array) -> Array:
    """Return [H, W] weights: 1 where an area changed, and 0 on a line or spot that a morphological opening removes."""
    is_changed = compute_squared_norm(gaussian_blur(result - original, WINDOW_SIGMA)) >= (4 * MIN_CONTRAST) ** 2
    return gaussian_blur(dilate_mask(erode_mask(is_changed, 2 * WINDOW_SIGMA), 2 * WINDOW_SIGMA), 1.5)


def fit_relighting(
    original: Array, result: Array, overlap_mask: BoolMask, edit_mask: EditMask
) -> LocalAffineModel | None:
    """Return the local affine color model from `original` to the aligned `result`, or None if they share no detail."""
    model, edge_fraction = fit_local_affine_model(original, result, overlap_mask)
    if edit_mask.is_global:
        # A restyle that happens to preserve some edges must not get patches of the original.
        if edge_fraction <= MAX_RESTYLE_EDGE_FRACTION:
            return None
        model = blend_in_coarse_model(model, original, result, overlap_mask)
        weight = float(apply_linear_ramp(edge_fraction, MAX_RESTYLE_EDGE_FRACTION, MIN_RELIGHT_EDGE_FRACTION))
        model = model._replace(confidence=model.confidence * weight)
    if edit_mask.is_user_mask:
        # The mask may cover a wire or a blemish, which the original's detail would reintroduce.
        model = model._replace(confidence=model.confidence * detect_broad_changes(original, result))
    if not model.confidence.any():
        return None
    if overlap_mask.all():
        return model
    return extrapolate_local_model(model, original, result, compute_distance_transform(~overlap_mask) > 2)
