"""Similarity measures for two aligned RGB images, from the strictest to the most tolerant.

- `compute_texture_similarity` (SSIM) needs equal contrast. It validates optical flow between color-matched images.
- `compute_local_ncc` ignores contrast, so it survives relighting and recoloring. `compute_structure_score` pools it.
- `compute_orientation_correlation` also ignores detail and edge polarity, so it survives a restyle.
"""

import numpy as np

from ..core.arrays import compute_squared_norm
from ..core.conversion import to_grayscale
from ..core.filters import MIN_CONTRAST, apply_difference_of_gaussians, gaussian_blur
from ..core.geometry import get_size, limit_area
from ..core.opencv import cv2
from ..core.resize import resize_image
from ..core.types import Array, BoolMask

VARIANCE_EPSILON = 1e-4  # the variance of a featureless patch
HALF_TEXTURE_VARIANCE = 2e-3  # the covariance at which a patch has half weight
THUMBNAIL_RESOLUTION = 32
MIN_ORIENTATION_CORRELATION = 0.28  # unrelated images very rarely exceed this


def compute_texture_similarity(image_a: Array, image_b: Array) -> Array:
    """Return the [H, W] contrast-structure term of SSIM (Wang et al., 2004), sharpened, and 0 on flat areas."""
    a, b = to_grayscale(image_a), to_grayscale(image_b)
    mean_a, mean_b = gaussian_blur(a, 2), gaussian_blur(b, 2)
    covariance = np.maximum(gaussian_blur(a * b, 2) - mean_a * mean_b, 0)
    variance_sum = np.maximum(gaussian_blur(a * a + b * b, 2) - mean_a**2 - mean_b**2, 0)
    similarity = np.minimum((2 * covariance + VARIANCE_EPSILON) / (variance_sum + VARIANCE_EPSILON), 1)
    return similarity**8 * covariance / (covariance + HALF_TEXTURE_VARIANCE)


def compute_local_ncc(image_a: Array, image_b: Array) -> tuple[Array, Array]:
    """Return the local normalized cross-correlation of the band-passed images, and its confidence, both [H, W].

    Correlations of 0.5 to 1 map to 0 to 1. The confidence is near 1 where both images have texture.
    """
    a, b = (apply_difference_of_gaussians(to_grayscale(image), 1) for image in (image_a, image_b))
    variance_a, variance_b = gaussian_blur(a * a, 3), gaussian_blur(b * b, 3)
    min_variance = np.minimum(variance_a, variance_b)
    correlation = gaussian_blur(a * b, 3) / np.sqrt(variance_a * variance_b + 1e-14)
    return np.clip((correlation - 0.5) * 2, 0, 1), min_variance / (min_variance + (MIN_CONTRAST / 3) ** 2)


def compute_structure_score(image_a: Array, image_b: Array, mask: BoolMask) -> float:
    """Return the confidence-weighted mean of `compute_local_ncc` inside `mask`, from 0 to 1."""
    correlation, confidence = compute_local_ncc(image_a, image_b)
    return float(correlation[mask] @ confidence[mask] / (confidence[mask].sum() + 0.01 * confidence.size))


def compute_orientation_field(image: Array, mask: BoolMask) -> Array:
    """Return the structure tensor's double-angle vectors inside `mask`, softly normalized, centered and flattened."""
    image = gaussian_blur(image, 0.7)
    dx, dy = cv2.Sobel(image, -1, 1, 0)[mask], cv2.Sobel(image, -1, 0, 1)[mask]
    vectors = np.c_[(dx * dx - dy * dy).sum(1), 2 * (dx * dy).sum(1)]
    magnitude = np.sqrt(compute_squared_norm(vectors))[:, None]
    vectors /= magnitude + np.median(magnitude) / 2 + 1e-3
    return (vectors - vectors.mean(0)).ravel()


def compute_orientation_correlation(image_a: Array, image_b: Array, mask: BoolMask) -> float:
    """Return the correlation, from -1 to 1, of the gradient orientations of two thumbnails inside `mask`."""
    size = limit_area(get_size(image_a), THUMBNAIL_RESOLUTION)
    mask = resize_image(mask.astype(np.float32), size) > 0.99
    if not mask.any():
        return 0
    a, b = (compute_orientation_field(resize_image(image, size), mask) for image in (image_a, image_b))
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-9))
