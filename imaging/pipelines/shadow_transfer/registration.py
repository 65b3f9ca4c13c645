"""Aligning a model's result with its canvas, geometrically and photometrically."""

import numpy as np

from ...core.arrays import apply_linear_ramp
from ...core.filters import gaussian_blur
from ...core.geometry import get_size
from ...core.morphology import dilate_mask
from ...core.types import Array, BoolMask
from ...registration.aligned_pair import build_aligned_pair
from ...registration.global_registration import Registration, get_initial_transforms, register_images
from ...registration.scene_matching import is_same_scene
from ...registration.similarity import compute_structure_score
from .log_domain import LOG_OFFSET
from .placement import ProductPlacement

MIN_SCORE_GAIN, MIN_SUBJECT_SCORE = 0.1, 0.15  # of `compute_structure_score`


def register_to_subject(canvas: Array, result: Array, subject_mask: BoolMask) -> Registration:
    """Apply `register_images`, but prefer a transform that aligns `subject_mask` better by `MIN_SCORE_GAIN`.

    A shadow is attached to its subject, which the model may have moved relative to the background.
    """
    sizes = get_size(canvas), get_size(result)

    def score_registration(registration: Registration) -> float:
        return compute_structure_score(canvas, registration.warp_to_original(result, sizes[0]), subject_mask)

    global_registration = register_images(canvas, result)
    min_score = score_registration(global_registration) + MIN_SCORE_GAIN
    if min_score >= compute_structure_score(canvas, canvas, subject_mask):
        return global_registration
    initial = Registration(get_initial_transforms(*sizes)[0], *sizes)
    candidate = max(
        initial, register_images(canvas, result, (~subject_mask).astype(np.float32)), key=score_registration
    )
    return candidate if score_registration(candidate) > min_score else global_registration


def match_gain_and_offset(result: Array, canvas: Array, valid_mask: BoolMask) -> Array:
    """Give each channel of `result` the median and standard deviation of `canvas` inside `valid_mask`.

    The regression of `fit_color_correction` would take resynthesized texture for excess contrast, and flatten the
    shadow with it. Unlike `fit_color_transform`, this matches only the exposure where the images are uncorrelated.
    """
    if valid_mask.sum() < 16:
        return result
    target, source = (gaussian_blur(image, 2)[valid_mask] for image in (canvas, result))
    exposure = (np.median(target, 0) + LOG_OFFSET) / (np.median(source, 0) + LOG_OFFSET)
    target_std, source_std = target.std(0) + 1e-3, source.std(0) + 1e-3
    correlation = ((target - target.mean(0)) * (source - source.mean(0))).mean(0) / (target_std * source_std)
    gain = exposure + apply_linear_ramp(correlation, 0.6, 0.8) * (target_std / source_std - exposure)
    return (gain * result + np.median(target - gain * source, 0)).astype(np.float32)


def align_to_canvas(result: Array, product: ProductPlacement) -> Array:
    """Return RGB `result`, of any size, in the geometry and colors of `product.canvas`, which fills what it lacks."""
    canvas, size, subject_mask = (
        product.canvas,
        product.placement.panel_size,
        dilate_mask(product.canvas_alpha > 0.5, 3),
    )
    registration = register_to_subject(canvas, result, subject_mask)
    aligned, overlap_mask = registration.warp_to_original(result, size), registration.compute_overlap_mask(size)
    lacks_subject = compute_structure_score(canvas, aligned, subject_mask) < MIN_SUBJECT_SCORE
    if lacks_subject and not is_same_scene(build_aligned_pair(registration, canvas, result)):
        raise ValueError(
            "`image` shows neither the subject nor its surroundings, so it has no shadow to transfer. Connect the "
            "model's output for this Place on Photo's crop."
        )
    aligned = match_gain_and_offset(aligned, canvas, overlap_mask & (product.normalized_distance >= 1))
    return np.where(overlap_mask[..., None], aligned, canvas)
