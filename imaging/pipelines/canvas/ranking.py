"""Ranking a target's variations by their agreement with each other and with the references."""

from collections.abc import Sequence

import numpy as np

from ...core.arrays import compute_squared_norm
from ...core.filters import apply_normalized_convolution
from ...core.geometry import get_size
from ...core.resize import resize_antialiased
from ...core.types import Array, BoolMask
from ...core.warp import warp_by_flow
from ...registration.optical_flow import estimate_dis_flow
from ...registration.similarity import compute_texture_similarity

FLOW_SMOOTHING_FRACTION = 0.15  # the Gaussian's sigma, of the panel's height


def rank_variations(panels: Sequence[Array], mask: BoolMask, references: Sequence[Array]) -> list[int]:
    """Return the indices of `panels` by ascending squared error, in `mask`, from their mean mixed with a reference.

    Each reference is aligned once, to that mean, so that no variation can warp it onto its own errors.
    """
    variations = np.stack([resize_antialiased(panel, get_size(mask)) for panel in panels])
    mean = variations.mean(0)
    aligned = np.stack([align_with_smooth_flow(reference, mean) for reference in references])
    # The nearest reference counts at each pixel, since the others may not show it.
    errors = [compute_squared_norm(variation - (mean + aligned) / 2).min(0)[mask].sum() for variation in variations]
    return np.argsort(errors, kind="stable").tolist()


def align_with_smooth_flow(moving: Array, fixed: Array) -> Array:
    """Warp `moving` onto `fixed` by DIS optical flow, smoothed by normalized convolution over matching texture."""
    flow = estimate_dis_flow(fixed, moving)
    weight = compute_texture_similarity(fixed, warp_by_flow(moving, flow)) + 1e-4
    sigma = FLOW_SMOOTHING_FRACTION * len(fixed)
    return warp_by_flow(moving, apply_normalized_convolution(flow, weight, sigma, epsilon=0))
