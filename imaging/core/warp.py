"""Backward warping: a transform maps each output pixel to the source position that it samples."""

import numpy as np

from .geometry import Box, Size, get_size
from .opencv import cv2
from .progress import check_cancellation
from .transforms import create_pixel_grid, get_crop_to_image_matrix, get_resize_matrix
from .types import Array

MAX_WARP_SIDE_LENGTH = 16000  # pixels per call; OpenCV's limit is 32,767


def select_interpolation(image: Array, lanczos: bool = False) -> int:
    """Return bilinear for an [H, W] mask, which must not overshoot, and otherwise bicubic or `lanczos`."""
    return cv2.INTER_LINEAR if image.ndim == 2 else cv2.INTER_LANCZOS4 if lanczos else cv2.INTER_CUBIC


def warp_affine(image: Array, transform: Array, size: Size, lanczos: bool = False) -> Array:
    """Warp `image` by 3x3 `transform` to `size`. Beyond its border an image is reflected, and a mask replicated."""
    check_cancellation()
    if size == get_size(image) and np.allclose(transform, np.eye(3), 0, 1e-9):
        return image.copy()
    flags = cv2.WARP_INVERSE_MAP | select_interpolation(image, lanczos)
    border = cv2.BORDER_REFLECT if image.ndim == 3 else cv2.BORDER_REPLICATE
    return cv2.warpAffine(image, transform[:2], size[::-1], flags=flags, borderMode=border)


def upsample_box(image: Array, full_size: Size, box: Box) -> Array:
    """Return `box` of `image` upsampled to `full_size`, as a new array, without computing the rest."""
    check_cancellation()
    if get_size(image) == full_size:
        return image[box.slices].copy()
    if box.size == full_size:  # several times faster than a warp
        return cv2.resize(image, full_size[::-1], interpolation=select_interpolation(image))
    transform = get_resize_matrix(full_size, get_size(image)) @ get_crop_to_image_matrix(box, box.size)
    return warp_affine(image, transform, box.size)


def warp_perspective(image: Array, homography: Array, size: Size, bicubic: bool = False) -> Array:
    """Warp `image` by `homography` to `size`, bilinearly unless `bicubic`, replicating its border."""
    flags = (cv2.INTER_CUBIC if bicubic else cv2.INTER_LINEAR) | cv2.WARP_INVERSE_MAP
    return cv2.warpPerspective(image, homography, size[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)


def sample_bilinear(image: Array, points: Array) -> Array:
    """Sample `image` at [H, W, 2] float32 `points`, replicating its border."""
    source = image.astype(np.float32, copy=False)
    return cv2.remap(source, points, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def warp_by_flow(image: Array, flow: Array) -> Array:
    """Backward-warp `image` by [H, W, 2] optical `flow`: output pixel p samples p + flow(p)."""
    return sample_bilinear(image, create_pixel_grid(get_size(flow)) + flow)
