"""Affine registration of an editing model's result. A transform is 3x3, from the original's pixels to the result's.

The two images have one viewpoint and may differ in content. For two viewpoints of one scene, see `homography_search`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..core.conversion import to_rgb_array
from ..core.geometry import Box, Size, get_size, limit_area, scale_size
from ..core.opencv import cv2
from ..core.resize import resize_image, resize_mask_any
from ..core.transforms import create_pixel_grid, get_crop_to_image_matrix, get_resize_matrix, transform_points
from ..core.types import Array, BoolMask
from ..core.warp import warp_affine
from .affine import estimate_affine_from_features, refine_affine_lucas_kanade
from .similarity import MIN_ORIENTATION_CORRELATION, compute_orientation_correlation, compute_structure_score

WORKING_RESOLUTION = 400  # images are registered at about this many pixels squared
MIN_SIDE_LENGTH = 24
VAE_DOWNSCALE_FACTORS = (8, 16, 32)
MIN_TRANSLATION_FRACTION = 0.02  # of the result's longer side
MIN_CONFIDENT_SCORE, MIN_MATCH_SCORE = 0.6, 0.2  # of `compute_structure_score`


@dataclass(frozen=True, eq=False)
class Registration:
    transform: Array
    original_size: Size
    result_size: Size
    is_matched: bool = False  # if not, `transform` follows from the two sizes alone

    @property
    def shared_size(self) -> Size:
        """The original's size, scaled to the lower of the two images' resolutions."""
        scale = math.sqrt(abs(np.linalg.det(self.transform)))
        return self.original_size if scale > 0.97 else scale_size(self.original_size, scale)

    def rescale_transform(self, original_size: Size, result_size: Size) -> Array:
        """Return the transform between copies of the two images that are resized to these sizes."""
        return (
            get_resize_matrix(self.result_size, result_size)
            @ self.transform
            @ get_resize_matrix(original_size, self.original_size)
        )

    def warp_to_original(self, image: Array, size: Size) -> Array:
        """Warp `image`, the result or a map of it at any resolution, onto the original at `size`, with antialiasing."""
        spacing = np.linalg.norm(self.rescale_transform(size, get_size(image))[:2, :2], axis=0).min()
        if spacing > 1.2:
            image = resize_image(image, scale_size(get_size(image), 1 / spacing))
        return warp_affine(image, self.rescale_transform(size, get_size(image)), size, lanczos=True)

    def discard_translation(self) -> "Registration | None":
        """Return the likeliest initial transform if this one only adds a translation to it, and otherwise None.

        Registration finds such a translation when an edit moves an object on a plain backdrop.
        """
        initial = get_initial_transforms(self.original_size, self.result_size)[0]
        corners = np.array([[0, 0], self.original_size[::-1]], float)
        shifts = transform_points(self.transform, corners) - transform_points(initial, corners)
        first, last = shifts / max(self.result_size)
        is_translation = np.linalg.norm(first - last) < MIN_TRANSLATION_FRACTION < np.linalg.norm(first + last) / 2
        return Registration(initial, self.original_size, self.result_size, is_matched=True) if is_translation else None

    def compute_overlap_mask(self, size: Size) -> BoolMask:
        """Return the pixels of the original, resized to `size`, that map inside the result."""
        points = transform_points(self.rescale_transform(size, self.result_size), create_pixel_grid(size))
        return cv2.inRange(points, (-0.6, -0.6), (self.result_size.width - 0.4, self.result_size.height - 0.4)) > 0


@dataclass(frozen=True, eq=False)
class ProxyPair:
    """The two images, unaligned, at the working resolution. `valid_mask` covers `original`."""

    original: Array
    result: Array
    valid_mask: BoolMask

    def score_transform(
        self, transform: Array, measure: Callable[[Array, Array, BoolMask], float] = compute_structure_score
    ) -> float:
        size = get_size(self.original)
        overlap_mask = Registration(transform, size, get_size(self.result)).compute_overlap_mask(size)
        return measure(self.original, warp_affine(self.result, transform, size), self.valid_mask & overlap_mask)

    def refine_transform(self, transform: Array) -> tuple[float, Array]:
        """Return the structure score and the transform after Lucas-Kanade refinement."""
        refined = refine_affine_lucas_kanade(self.original, self.result, transform, self.valid_mask)
        return self.score_transform(refined), refined


def get_initial_transforms(original_size: Size, result_size: Size) -> list[Array]:
    """Return what the sizes imply, likeliest first: a VAE's center crop, a resize and center crop, or a stretch."""
    scale = 1 / result_size.compute_fit_scale(original_size)
    y, x = (np.array(result_size) - scale * np.array(original_size) + scale - 1) / 2
    transforms = [get_resize_matrix(original_size, result_size), np.array([[scale, 0, x], [0, scale, y], [0, 0, 1]])]
    if not original_size.has_same_aspect_ratio(result_size):
        transforms.reverse()
    if any(result_size == Box.from_vae_crop(original_size, factor).size for factor in VAE_DOWNSCALE_FACTORS):
        transforms.insert(
            0, np.linalg.inv(get_crop_to_image_matrix(Box.from_centered_size(result_size, original_size), result_size))
        )
    return transforms


def select_by_structure(pair: ProxyPair, transforms: list[Array]) -> tuple[float, int]:
    """Return the best structure score and its index. The first wins a near tie, since it may need no resampling."""
    scores = [pair.score_transform(transform) for transform in transforms]
    return next((score, index) for index, score in enumerate(scores) if score >= max(scores) - 0.01)


def select_by_orientation(pair: ProxyPair, transforms: list[Array]) -> int:
    """Return the index of a clearly best transform, or 0. A restyle's composition still tells a stretch from a crop."""
    scores = [pair.score_transform(transform, compute_orientation_correlation) for transform in transforms]
    return int(np.argmax(scores)) if max(scores) > max(scores[0] + 0.1, MIN_ORIENTATION_CORRELATION) else 0


def estimate_transform(pair: ProxyPair, initial: Array, initial_score: float) -> tuple[float, Array]:
    """Refine `initial` and, if it scores low, also a fit to SIFT matches. Return the best score and its transform."""
    candidates = [pair.refine_transform(initial)]
    is_confident = max(candidates[0][0], initial_score) >= MIN_CONFIDENT_SCORE
    if not is_confident and (transform := estimate_affine_from_features(pair.original, pair.result)) is not None:
        candidates.append(pair.refine_transform(transform))
    return max(candidates, key=lambda candidate: candidate[0])


def register_images(original: Array, result: Array, ignored_mask: Array | None = None) -> Registration:
    """Register RGB `result` to `original`. `ignored_mask` covers `original` at any resolution, and excludes pixels."""
    sizes = get_size(original), get_size(result)
    priors = [Registration(transform, *sizes) for transform in get_initial_transforms(*sizes)]
    size = limit_area(priors[0].shared_size, WORKING_RESOLUTION)
    if min(size) < MIN_SIDE_LENGTH:
        return priors[0]
    result_size = scale_size(sizes[1], size.height / sizes[0].height / priors[0].transform[1, 1])
    valid_mask = np.ones(size, bool) if ignored_mask is None else ~resize_mask_any(ignored_mask, size)
    pair = ProxyPair(to_rgb_array(resize_image(original, size)), resize_image(result, result_size), valid_mask)
    initial_transforms = [prior.rescale_transform(size, result_size) for prior in priors]

    initial_score, index = select_by_structure(pair, initial_transforms)
    score, transform = estimate_transform(pair, initial_transforms[index], initial_score)
    if max(score, initial_score) < MIN_MATCH_SCORE:
        return priors[select_by_orientation(pair, initial_transforms)]
    if score < initial_score + 0.005:  # too small a gain to justify resampling
        return Registration(priors[index].transform, *sizes, is_matched=True)
    return Registration(Registration(transform, size, result_size).rescale_transform(*sizes), *sizes, is_matched=True)
