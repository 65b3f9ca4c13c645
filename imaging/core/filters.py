"""Linear filters, with and without a validity mask."""

from collections.abc import Callable, Iterator

import numpy as np

from .arrays import broadcast_to_channels, multiply_channels
from .conversion import to_grayscale, to_uint8
from .opencv import cv2
from .progress import check_cancellation
from .types import Array, BoolMask

MIN_CONTRAST = 0.01  # on the scale of 0 to 1; lower contrast is noise


def gaussian_blur(image: Array, sigma: float) -> Array:
    check_cancellation()
    return cv2.GaussianBlur(image.astype(np.float32, copy=False), (0, 0), sigma)


def tent_blur(image: Array, radius: float) -> Array:
    """Apply a box filter of `radius` pixels twice. The cost does not depend on `radius`."""
    check_cancellation()
    kernel_size = (2 * round(radius) + 1,) * 2
    return cv2.blur(cv2.blur(image, kernel_size), kernel_size).reshape(image.shape)


def apply_normalized_convolution(
    image: Array,
    weight: Array,
    scale: float,
    *,
    blur: Callable[[Array, float], Array] = gaussian_blur,
    epsilon: float = 1e-6,
) -> Array:
    """Return the local mean of [H, W] or [H, W, C] `image` under [H, W] `weight` (Knutsson and Westin, 1993).

    `scale` is the second argument of `blur`. The mean tends to 0 where the blurred weight falls below `epsilon`.
    """
    weight = weight.astype(np.float32, copy=False)
    return blur(multiply_channels(image, weight), scale) / broadcast_to_channels(blur(weight, scale) + epsilon, image)


def apply_difference_of_gaussians(image: Array, sigma: float) -> Array:
    """Band-pass `image`: blur it by `sigma` pixels, and subtract a further blur of 2 `sigma`."""
    fine = gaussian_blur(image, sigma)
    return fine - gaussian_blur(fine, 2 * sigma)


def normalize_local_contrast(rgb: Array) -> Array:
    """Return uint8 grayscale of uniform local mean and contrast, so that a tracker is invariant to illumination."""
    detail = apply_difference_of_gaussians(to_grayscale(rgb), 1)
    return to_uint8(0.5 + 0.2 * detail / np.sqrt(gaussian_blur(detail**2, 4) + (MIN_CONTRAST / 4) ** 2))


def decompose_into_bands(image: Array, valid_mask: BoolMask, radii: list[int]) -> Iterator[Array]:
    """Yield the Laplacian stack of `image` over `valid_mask`: a band for each of `radii`, and then the residual."""
    for radius in radii:
        low_pass = apply_normalized_convolution(image, valid_mask, radius, blur=tent_blur)
        yield image - low_pass
        image = low_pass
    yield image
