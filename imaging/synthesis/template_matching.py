"""Exhaustive search for the sources that look like a hole's context, by masked correlation in the Fourier domain."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import fft

from ..core.arrays import compute_squared_norm
from ..core.geometry import Size, get_size
from ..core.opencv import cv2
from ..core.progress import check_cancellation
from ..core.transforms import create_pixel_grid, get_box_center
from ..core.types import Array
from .search_window import SearchWindow

BRIGHTNESS_INVARIANCE = 0.7  # the fraction of a constant luminance difference that is ignored
INVALID_CONTEXT_COST = 1.0  # for context that maps to invalid pixels, in variances of the context
INVALID_HOLE_COST = 1.0  # for a part of the hole that does, likewise
DISTANCE_COST = 0.4  # relative, per hole side between the hole and its source
SUPPRESSION_RADIUS = 3  # pixels around a match in which no other is taken


class SourceVariant(NamedTuple):
    cost_factor: float = 1
    scale: float = 1
    is_mirrored: bool = False

    def build_matrix(self, center: Array) -> Array:
        """Return the 3x3 transform that leaves `center` in place."""
        matrix = np.diag([-self.scale if self.is_mirrored else self.scale, self.scale, 1.0])
        matrix[:2, 2] = center - matrix[:2, :2] @ center
        return matrix


SOURCE_VARIANTS = (
    SourceVariant(),
    SourceVariant(cost_factor=1.05, is_mirrored=True),
    SourceVariant(cost_factor=1.15, scale=1.25),
    SourceVariant(cost_factor=1.15, scale=0.8),
)


class TemplateMatcher:
    """Holds the spectra of `variants` of the window, within `radius` hole sides, so that a query costs a few FFTs."""

    def __init__(self, window: SearchWindow, variants: Sequence[SourceVariant], radius: float) -> None:
        context = window.context_box
        box = context.expand(math.ceil(radius * window.hole_side), get_size(window.valid_mask))
        # The transform is cyclic; the padding lets a template overhang the box without meeting the opposite side.
        self.shape = Size(*(fft.next_fast_len(a + b // 3, True) for a, b in zip(box.size, context.size, strict=True)))
        mean = window.context_features.mean((1, 2), keepdims=True)  # centering keeps float32 precise enough
        self.template, features = window.context_features - mean, (window.features - mean) * window.valid_mask
        planes = [*features, np.square(features).sum(0), window.valid_mask.astype(np.float32)]
        half_size, period = np.array(context.size[::-1]) // 2, np.array(self.shape[::-1])
        self.shifts = ((create_pixel_grid(self.shape) + half_size) % period - half_size).astype(np.float32)
        self.matrices, spectra, factors = [], [], []
        for variant in variants:
            matrix = variant.build_matrix(get_box_center(box)) @ [[1, 0, box.left], [0, 1, box.top], [0, 0, 1]]
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            warped = np.stack([cv2.warpAffine(plane, matrix[:2], box.size[::-1], flags=flags) for plane in planes])
            displacement = cv2.transform(
                self.shifts, np.c_[matrix[:2, :2], matrix[:2] @ [*half_size, 1] - get_box_center(context)]
            )
            distance = np.sqrt(compute_squared_norm(displacement)) / window.hole_side
            self.matrices.append(matrix)
            spectra.append(fft.rfft2(warped, self.shape))
            factors.append(variant.cost_factor * (1 + DISTANCE_COST * distance))
        self.spectra, self.cost_factors = np.stack(spectra, 1), np.array(factors, np.float32)

    def compute_costs(self, weight: Array, hole_weight: Array) -> Array:
        """Return [variants, *`shape`] costs. The terms of the squared difference are correlations (Padfield, 2012)."""
        channels, squared_norm = self.template, np.square(self.template).sum(0)
        means = (channels * weight).sum((1, 2))
        variance = float((squared_norm * weight).sum() - means @ means) + 1e-4
        invalid_cost = variance * (INVALID_CONTEXT_COST * weight + INVALID_HOLE_COST * hole_weight)
        planes = np.stack([*(-2 * weight * channels), weight, weight * squared_norm - invalid_cost], dtype=np.float32)
        kernels = fft.fft(fft.rfft(planes, self.shape.width), self.shape.height, 1).conj()
        products = self.spectra[0] * kernels[0]
        for spectrum, kernel in zip(self.spectra[1:], kernels[1:], strict=True):
            products += spectrum * kernel
        costs = fft.irfft2(products, self.shape) + np.float32(invalid_cost.sum() + 1e-5)
        luminance_difference = fft.irfft2(
            self.spectra[0] * kernels[-2] + self.spectra[-1] * (kernels[0] / 2), self.shape
        )
        return (costs - BRIGHTNESS_INVARIANCE * luminance_difference**2) * self.cost_factors

    def find_matches(self, weight: Array, hole_weight: Array, count: int) -> Array:
        """Return [`count`, 3, 3] transforms from the context box to the window, best first.

        They minimize the squared feature difference under `weight`, and the part of `hole_weight` that maps to
        invalid pixels. Both cover the context box.
        """
        check_cancellation()
        costs = self.compute_costs(weight / weight.sum(), hole_weight / hole_weight.sum())
        span, transforms = np.arange(-SUPPRESSION_RADIUS, SUPPRESSION_RADIUS + 1), []
        for _ in range(count):
            variant, y, x = np.unravel_index(costs.argmin(), costs.shape)
            costs[variant, (y + span[:, None]) % self.shape.height, (x + span) % self.shape.width] = np.inf
            translation = np.eye(3)
            translation[:2, 2] = self.shifts[y, x]
            transforms.append(self.matrices[variant] @ translation)
        return np.array(transforms)
