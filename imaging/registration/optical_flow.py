"""Dense optical flow between two roughly aligned images, and its confidence. Flow is [H, W, 2] (x, y), in pixels."""

import numpy as np

from ..core.arrays import compute_squared_norm
from ..core.conversion import to_grayscale, to_uint8
from ..core.opencv import cv2
from ..core.types import Array
from ..core.warp import warp_by_flow
from .similarity import compute_texture_similarity

MIN_FLOW_SIDE_LENGTH = 48  # OpenCV's DIS crashes on images that are too narrow for its pyramid


def estimate_dis_flow(source: Array, target: Array, fine: bool = True) -> Array:
    """Return the flow by Dense Inverse Search (Kroeger et al., 2016): RGB `source` at p matches `target` at p + flow.

    Without `fine`, the search stops at half resolution, which is four times as fast.
    """
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)  # no variational refinement
    dis.setFinestScale(0 if fine else 1)
    return dis.calc(to_uint8(to_grayscale(source)), to_uint8(to_grayscale(target)), np.empty(0))


def invert_flow(flow: Array) -> Array:
    """Invert `flow` by damped fixed-point iteration."""
    inverse = -flow
    for _ in range(6):
        inverse = (inverse - warp_by_flow(flow, inverse)) / 2
    return inverse


def compute_cauchy_weight(residuals: Array, scale: float) -> Array:
    """Return the Cauchy weight of [..., 2] `residuals`, which is 1/2 at a length of `scale` pixels.

    Its square is the Geman-McClure weight. Unlike in `compute_geman_mcclure_weights`, the scale is fixed.
    """
    return 1 / (1 + compute_squared_norm(residuals) / scale**2)


def estimate_flow_with_confidence(source: Array, target: Array, fine: bool = True) -> tuple[Array, Array]:
    """Return DIS flow and its [H, W] confidence: texture similarity times forward-backward consistency."""
    flow, backward_flow = estimate_dis_flow(source, target, fine), estimate_dis_flow(target, source, fine=False)
    consistency = compute_cauchy_weight(flow + warp_by_flow(backward_flow, flow), 1) ** 2
    return flow, compute_texture_similarity(source, warp_by_flow(target, flow)) * consistency
