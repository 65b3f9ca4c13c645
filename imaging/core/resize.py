"""Resizing. `resize_antialiased` is for pixels that reach the output, and the faster `resize_image` for analysis."""

import math

import numpy as np
import torch
from torch.nn import functional

from .arrays import multiply_channels
from .conversion import to_array
from .geometry import Size, get_size
from .morphology import dilate_mask
from .opencv import cv2
from .progress import check_cancellation
from .types import Array, BoolMask

MAX_PIXELS_PER_CALL = 30_000_000  # about half a second on two cores


def resize_antialiased(image: Array, size: Size, mode: str = "bicubic") -> Array:
    """Resize [H, W] or [H, W, C] `image` to float32 with a "bicubic" or "bilinear" kernel widened by the downscale."""
    check_cancellation()
    image = image.astype(np.float32, copy=False)
    if get_size(image) == size:
        return image
    if math.prod(map(max, image.shape, size)) > MAX_PIXELS_PER_CALL:
        return resize_axis(resize_axis(image, 1, size.width, mode), 0, size.height, mode)
    planes = torch.from_numpy(np.atleast_3d(image))[None].movedim(-1, 1)
    resized = functional.interpolate(planes, size, mode=mode, antialias=True)[0].movedim(0, -1).numpy()
    return resized if image.ndim == 3 else resized[..., 0]


def resize_axis(image: Array, axis: int, length: int, mode: str) -> Array:
    """Resize `axis` of `image` to `length`, in strips, so that a large resize can be cancelled."""
    output = np.empty((*image.shape[:axis], length, *image.shape[axis + 1 :]), np.float32)
    strip_width = max(MAX_PIXELS_PER_CALL // max(image.shape[axis], length), 1)
    starts = range(strip_width, image.shape[1 - axis], strip_width)
    for source, strip in zip(np.split(image, starts, 1 - axis), np.split(output, starts, 1 - axis), strict=True):
        strip[...] = resize_antialiased(source, get_size(strip), mode)
    return output


def resize_tensor(image: torch.Tensor, size: Size, mode: str = "bicubic") -> torch.Tensor:
    """Apply `resize_antialiased` to an [H, W, C] tensor, and return a CPU tensor."""
    return torch.from_numpy(resize_antialiased(to_array(image), size, mode))


def resize_premultiplied(rgb: Array, alpha: Array, size: Size, mode: str) -> tuple[Array, Array]:
    """Return (`rgb` times [H, W] `alpha`, `alpha`) at `size`, so that transparent pixels do not bleed into the edge."""
    return resize_antialiased(multiply_channels(rgb, alpha), size, mode), resize_antialiased(alpha, size, mode)


def resize_image(image: Array, size: Size) -> Array:
    """Resize `image` by area averaging when downscaling, and bilinearly when upscaling."""
    check_cancellation()
    # At exactly half size, bilinear interpolation equals INTER_AREA and is ten times as fast.
    while len(image) % (2 * size.height) == 0 and image.shape[1] % (2 * size.width) == 0:
        image = cv2.resize(image, None, None, 0.5, 0.5, cv2.INTER_LINEAR)
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA if size.height < len(image) else cv2.INTER_LINEAR)


def resize_mask_any(mask: Array, size: Size) -> BoolMask:
    """Return the pixels at `size` that overlap any nonzero pixel of `mask`."""
    return resize_image(mask.astype(np.float32, copy=False), size) > 0


def resize_mask_conservative(mask: BoolMask, size: Size) -> BoolMask:
    """Return the pixels at `size` to which a pixel of `mask` contributes in an antialiased bicubic resize."""
    if mask.shape == size:
        return mask
    # The bicubic kernel's support is wider than the bilinear kernel's by this radius.
    radius = math.ceil(max(1, size.height / mask.shape[0], size.width / mask.shape[1]))
    return dilate_mask(resize_antialiased(mask, size, "bilinear") > 0, radius, square=True)


def splat_mask(mask: BoolMask, transform: Array, size: Size) -> BoolMask:
    """Return the pixels at `size` on which a pixel of `mask` lands, under the scale and shift in `transform`."""
    rows, columns = (
        np.rint(indices * transform[axis, axis] + transform[axis, 2]).astype(np.intp).clip(0, length - 1)
        for axis, indices, length in zip((1, 0), np.nonzero(mask), size, strict=True)
    )
    resampled = np.zeros(size, bool)
    resampled[rows, columns] = True
    return resampled
