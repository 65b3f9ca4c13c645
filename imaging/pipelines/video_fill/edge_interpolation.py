"""Interpolating a thin hole along the edges that cross it, by anisotropic diffusion."""

from collections.abc import Sequence

import numpy as np

from ...core.arrays import broadcast_to_channels
from ...core.conversion import to_grayscale
from ...core.filters import tent_blur
from ...core.opencv import cv2
from ...core.progress import check_cancellation
from ...core.types import Array, BoolMask

BIHARMONIC_ITERATION_COUNT, DIRECTIONAL_ITERATION_COUNT, MOMENTUM = 5, 10, 0.7
ORIENTATION_RADIUS = 3  # pixels over which an edge's direction is measured
HOLE_EVIDENCE = 0.3  # the weight of an interpolated pixel in that measurement
ENERGY_FLOOR = 1e-5
# The negated bilaplacian, scaled to a stable step.
BIHARMONIC_STEP = np.float32(-1 / 32) * np.array(
    [[0, 0, 1, 0, 0], [0, 2, -8, 2, 0], [1, -8, 20, -8, 1], [0, 2, -8, 2, 0], [0, 0, 1, 0, 0]], np.float32
)
DIRECTIONS = (0, 1), (1, 0), (1, 1), (1, -1)  # (dy, dx)


def build_line_kernel(direction: tuple[int, int], taps: tuple[float, float, float]) -> Array:
    kernel, (dy, dx) = np.zeros((3, 3), np.float32), direction
    kernel[[1 - dy, 1, 1 + dy], [1 - dx, 1, 1 + dx]] = taps
    return kernel


DERIVATIVE_KERNELS = [build_line_kernel(direction, (-1, 0, 1)) for direction in DIRECTIONS]
DIFFUSION_STEPS = [build_line_kernel(direction, (0.5, -1, 0.5)) for direction in DIRECTIONS]


def run_diffusion(rgb: Array, kernels: Sequence[Array], rates: Sequence[Array], iteration_count: int) -> Array:
    """Repeatedly add `rgb` filtered by each of `kernels`, times its [H, W] rate, with heavy-ball momentum."""
    rgb, velocity = rgb.copy(), np.zeros_like(rgb)
    rates = [broadcast_to_channels(rate, rgb) for rate in rates]
    for _ in range(iteration_count):
        check_cancellation()
        velocity *= MOMENTUM
        for kernel, rate in zip(kernels, rates, strict=True):
            cv2.accumulateProduct(cv2.filter2D(rgb, -1, kernel), rate, velocity)
        rgb += velocity
    return rgb


def compute_direction_weights(rgb: Array, hole_mask: BoolMask) -> Array:
    """Return [directions, H, W] weights that sum to 1, and favor the direction in which `rgb` changes least."""
    gray, evidence = to_grayscale(rgb), np.where(hole_mask, np.float32(HOLE_EVIDENCE), np.float32(1))
    derivatives = (cv2.filter2D(gray, -1, kernel) for kernel in DERIVATIVE_KERNELS)
    energies = np.stack([tent_blur(values * values * evidence, ORIENTATION_RADIUS) for values in derivatives])
    energies = np.maximum(energies, 0) + ENERGY_FLOOR
    weights = np.square(np.square(energies.min(0) / energies))
    return weights / weights.sum(0)


def interpolate_along_edges(rgb: Array, hole_mask: BoolMask) -> Array:
    """Refine a smooth fill `rgb` of `hole_mask`: along a dominant direction, or else towards a thin-plate spline."""
    hole = hole_mask.astype(np.float32)
    rgb = run_diffusion(rgb, [BIHARMONIC_STEP], [hole], BIHARMONIC_ITERATION_COUNT)
    weights = compute_direction_weights(rgb, hole_mask) * hole
    biharmonic_rate = 0.8 * (hole - 0.9 * weights.max(0))
    kernels = [BIHARMONIC_STEP, *DIFFUSION_STEPS]
    return run_diffusion(rgb, kernels, [biharmonic_rate, *weights], DIRECTIONAL_ITERATION_COUNT).clip(0, 1)
