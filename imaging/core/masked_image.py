"""Resampling only the valid pixels of an image, at a cost that follows the output's size and not the image's."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .arrays import compute_squared_norm, multiply_channels
from .dynamic_range import ToneCurve
from .geometry import Box, Size, get_size, scale_size
from .opencv import cv2
from .resize import resize_image
from .transforms import create_pixel_grid, transform_points
from .types import Array, BoolMask
from .validation import CHECK_SOURCE_HINT, validate_finite
from .warp import MAX_WARP_SIDE_LENGTH


@dataclass(frozen=True, eq=False)
class MaskedImage:
    """[H, W, 3 or 4] `pixels`. Those that are transparent, or true in [H, W] `invalid_mask`, affect no output."""

    pixels: Array
    invalid_mask: BoolMask | None = None

    @property
    def size(self) -> Size:
        return get_size(self.pixels)

    def compress_range(self, curve: ToneCurve) -> "MaskedImage":
        return self if curve.peak == 1 else MaskedImage(curve.compress(self.pixels), self.invalid_mask)


class MaskedArray(NamedTuple):
    rgb: Array  # [H, W, 3] float32
    valid_mask: BoolMask


def crop_premultiplied(image: MaskedImage, box: Box, size: Size) -> Array:
    """Return `box` at `size` as premultiplied RGBA whose alpha is validity, from about four samples per pixel."""
    stride = max(round(0.5 * box.size.height / size.height), 1)
    offsets = [min(stride, length) // 2 for length in box.size]  # centered, so that subsampling shifts nothing
    lattice = slice(box.top + offsets[0], box.bottom, stride), slice(box.left + offsets[1], box.right, stride)
    pixels = image.pixels[lattice]
    is_invalid = np.zeros(get_size(pixels), bool) if image.invalid_mask is None else image.invalid_mask[lattice]
    if pixels.shape[2] == 4:
        pixels, is_invalid = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), is_invalid | (pixels[..., 3] < 0.5)
    if is_invalid.any():  # otherwise alpha is added after downscaling, which is cheaper
        pixels = cv2.copyTo(cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA), (~is_invalid).view(np.uint8))
    if stride > 1:
        steps = np.array([box.size.width / size.width, box.size.height / size.height])
        matrix = np.c_[np.diag(steps / 2), steps / 4 - 0.5 - offsets[::-1]] / stride
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        pixels = cv2.warpAffine(pixels, matrix, scale_size(size, 2)[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)
    pixels = resize_image(pixels, size)
    validate_finite(pixels, "target` or `reference", CHECK_SOURCE_HINT)
    return pixels if pixels.shape[2] == 4 else cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA)


def unpremultiply_alpha(rgba: Array) -> MaskedArray:
    rgb, alpha = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), cv2.extractChannel(rgba, 3)
    return MaskedArray(multiply_channels(rgb, 1 / np.maximum(alpha, 0.1)), alpha > 0.6)


def crop_masked_image(image: MaskedImage, box: Box, size: Size | None = None) -> MaskedArray:
    """Return `box` of `image`, resized to `size` if that is given."""
    rgba = crop_premultiplied(image, box, size or box.size)
    if size and size != box.size:
        return unpremultiply_alpha(rgba)
    return MaskedArray(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), rgba[..., 3] > 0)


def remap_masked_image(image: MaskedImage, points: Array) -> MaskedArray:
    """Sample `image` bicubically at [H, W, 2] float32 `points`, prefiltered against aliasing where they are sparse."""
    x, y = cv2.split(points)
    box = Box(math.floor(y.min()), math.floor(x.min()), math.ceil(y.max()) + 1, math.ceil(x.max()) + 1)
    box = box.expand(4, image.size)
    if min(box.size) <= 0:
        return unpremultiply_alpha(np.zeros((*get_size(points), 4), np.float32))
    spacing = estimate_sample_spacing(points)
    size = scale_size(box.size, min(1.2 / spacing if spacing > 1.5 else 1, 2 * MAX_WARP_SIDE_LENGTH / max(box.size)))
    x = (x - (box.left - 0.5)) * (size.width / box.size.width) - 0.5
    y = (y - (box.top - 0.5)) * (size.height / box.size.height) - 0.5
    return unpremultiply_alpha(cv2.remap(crop_premultiplied(image, box, size), x, y, cv2.INTER_CUBIC))


def estimate_sample_spacing(points: Array) -> float:
    """Return the median distance, in pixels, between neighbors in [H, W, 2] `points`."""
    if min(get_size(points)) < 2:
        return 1
    dy, dx = points[1::8, ::8] - points[:-1:8, ::8], points[::8, 1::8] - points[::8, :-1:8]
    return float((np.median(compute_squared_norm(dy)) * np.median(compute_squared_norm(dx))) ** 0.25)


def warp_masked_image(image: MaskedImage, homography: Array, size: Size) -> MaskedArray:
    """Backward-warp `image` to `size`. `homography` maps output pixels to `image`."""
    return remap_masked_image(image, transform_points(homography, create_pixel_grid(size)))
