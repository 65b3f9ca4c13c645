"""Correcting a homography that feature matches on a repeated structure have put whole periods away."""

import numpy as np

from ..core.conversion import to_grayscale
from ..core.filters import apply_normalized_convolution
from ..core.geometry import Box, limit_area
from ..core.masked_image import MaskedImage, crop_masked_image
from ..core.morphology import dilate_mask
from ..core.opencv import cv2
from ..core.transforms import get_box_corners, get_crop_to_image_matrix, get_resize_matrix, transform_points
from ..core.types import Array

WORKING_RESOLUTION = 160
MIN_SHIFT = 3  # working pixels; a smaller one is parallax
MIN_CORRELATION = 0.8  # of the whole scene after the correction
MAX_ERROR_RATIO = 0.7  # of 1 - correlation, after the correction to before it
PEAK_COUNT = 4


def extract_detail(image: MaskedImage) -> tuple[Array, Array]:
    """Return all of `image`, downscaled and high-pass filtered and 0 where invalid, and its transform to `image`."""
    box, size = Box.from_size(image.size), limit_area(image.size, WORKING_RESOLUTION)
    rgb, valid_mask = crop_masked_image(image, box, size)
    gray = cv2.blur(to_grayscale(rgb), (3, 3))
    return (gray - apply_normalized_convolution(gray, valid_mask, 4)) * valid_mask, get_crop_to_image_matrix(box, size)


def find_correlation_peaks(first: Array, second: Array) -> list[Array]:
    """Return the likeliest (x, y) shifts from [H, W] `first` to `second`, by phase correlation."""
    spectrum = np.fft.rfft2(second) * np.fft.rfft2(first).conj()
    correlation = np.fft.fftshift(np.fft.irfft2(spectrum / (np.abs(spectrum) + 1e-9), first.shape))
    response = cv2.GaussianBlur(correlation, (3, 3), 0)
    response[response < dilate_mask(response, 3)] = 0
    padded, shifts = np.pad(np.maximum(correlation, 0), 1), []
    for index in np.argpartition(response, -PEAK_COUNT, None)[-PEAK_COUNT:]:
        y, x = divmod(int(index), first.shape[1])
        moments = cv2.moments(padded[y : y + 3, x : x + 3])
        centroid = np.array([moments["m10"], moments["m01"]]) / (moments["m00"] + 1e-9) - 1
        shifts.append(centroid + np.array([x - first.shape[1] // 2, y - len(first) // 2]))
    return shifts


def correct_period(target: MaskedImage, reference: MaskedImage, homography: Array) -> Array | None:
    """Return a homography under which the whole scene matches clearly better than under `homography`, or None.

    The candidates are shifts of `homography` and, since a grid also matches itself upside down, of equal framing.
    Phase correlation whitens the spectrum, so the parts that do not repeat decide.
    """
    (detail, to_target), (source, to_reference) = extract_detail(target), extract_detail(reference)

    def warp_reference(matrix: Array) -> Array:
        matrix, flags = np.linalg.inv(to_reference) @ matrix @ to_target, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpPerspective(source, matrix, detail.shape[::-1], flags=flags)

    def compute_error(matrix: Array) -> float:
        warped = warp_reference(matrix)
        first, second = detail * (warped != 0), warped * (detail != 0)
        return 1 - float(np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-9))

    candidates = []
    for start in (homography, get_resize_matrix(target.size, reference.size)):
        for shift in find_correlation_peaks(detail, warp_reference(start)):
            x, y = to_target[:2, :2] @ shift
            candidates.append(start @ [[1, 0, x], [0, 1, y], [0, 0, 1]])
    best = min(candidates, key=compute_error)
    corners = get_box_corners(Box.from_size(target.size))
    distances = np.linalg.norm(transform_points(best, corners) - transform_points(homography, corners), axis=1)
    is_distinct = np.median(distances) > MIN_SHIFT * to_reference[0, 0]
    is_better = compute_error(best) < min(MAX_ERROR_RATIO * compute_error(homography), 1 - MIN_CORRELATION)
    return best if is_distinct and is_better else None
