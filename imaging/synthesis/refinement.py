"""Affine refinement of matches, which follows a repeated structure through perspective and to a fraction of a pixel."""

import numpy as np

from ..core.geometry import get_size
from ..core.opencv import cv2
from ..core.transforms import create_pixel_grid
from ..core.types import Array
from ..core.warp import sample_bilinear
from .search_window import SearchWindow

SAMPLE_COUNT = 300
ITERATION_COUNT = 6
LINEAR_STIFFNESS = 0.0015  # the relative error that a deformation of one pixel per hole side must remove
TRANSLATION_STIFFNESS = 0.01  # and a shift of one pixel
MAX_ERROR_RATIO = 0.97  # a refinement that removes less is dropped, since whole pixels copy more sharply


def refine_transforms(window: SearchWindow, transforms: Array, context_weight: Array) -> Array:
    """Refine [N, 3, 3] `transforms` under `context_weight`, by regularized Lucas-Kanade on luminance with a bias."""
    cumulative = np.cumsum(context_weight, dtype=np.float64)
    indices = np.searchsorted(cumulative, (np.arange(SAMPLE_COUNT) + 0.5) / SAMPLE_COUNT * cumulative[-1])
    points = create_pixel_grid(get_size(context_weight)).reshape(-1, 2)[indices]
    template = window.context_features[0].ravel()[indices]
    to_basis = np.diag([1 / window.hole_side, 1 / window.hole_side, 1])
    to_basis[:2, 2] = -points.mean(0) / window.hole_side
    homogeneous = np.c_[points, np.ones(SAMPLE_COUNT)]
    basis, start = np.float32(homogeneous @ to_basis.T), np.float32(homogeneous @ transforms[:, :2].swapaxes(1, 2))
    parameters, errors = np.zeros((len(transforms), 2, 3), np.float32), []
    stiffness = np.diag(np.tile([LINEAR_STIFFNESS, LINEAR_STIFFNESS, TRANSLATION_STIFFNESS], 2))
    for iteration in range(ITERATION_COUNT + 1):
        samples = sample_bilinear(window.luminance_jet, start + basis @ parameters.swapaxes(1, 2))
        luminance, dx, dy, validity = cv2.split(samples)
        count = validity.sum(1, keepdims=True) + 1e-3
        residuals = template - luminance
        residuals -= (residuals * validity).sum(1, keepdims=True) / count
        errors.append((validity * residuals**2).sum(1, keepdims=True) / count + 1e-6)
        if iteration == ITERATION_COUNT:
            break
        weights = validity / (1 + residuals**2 / (4 * errors[-1])) / count / errors[-1]
        jacobian = np.concatenate([dx[:, None] * basis.T, dy[:, None] * basis.T], 1)
        weighted = jacobian * weights[:, None]
        gradient = weighted @ residuals[..., None] - stiffness @ parameters.reshape(-1, 6, 1)
        parameters += np.linalg.solve(weighted @ jacobian.swapaxes(1, 2) + stiffness, gradient).reshape(-1, 2, 3)
    refined = transforms.copy()
    refined[:, :2] += (parameters @ to_basis) * (errors[-1] < MAX_ERROR_RATIO * errors[0])[..., None]
    return refined
