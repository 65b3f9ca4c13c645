"""The window around one region of one frame, its spatial interpolation, and the matching of other estimates to it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...core.arrays import compute_squared_norm, multiply_channels
from ...core.conversion import to_grayscale
from ...core.convolution_pyramid import interpolate_inverse_distance
from ...core.geometry import Box
from ...core.masks import InpaintRegion
from ...core.morphology import compute_distance_transform, dilate_mask
from ...core.opencv import cv2
from ...core.types import Array, BoolMask
from .edge_interpolation import interpolate_along_edges
from .masked_video import MaskedVideo

# Lengths are in pixels at 640x360, and errors are expected squared errors on the scale of 0 to 1.
MAX_THIN_DEPTH = 5  # a hole whose pixels are all this near its boundary is thin
MIN_THIN_FRACTION = 0.25  # of a hole, for interpolation along edges to be worth its time
RING_WIDTH = 3  # of the valid pixels on which an estimate is compared with the frame
MAX_ILLUMINATION_ERROR = 0.01  # the squared residual times depth at which half of a membrane offset is applied
UNKNOWN_ERROR = 1.0


class Estimate(NamedTuple):
    """One source's values for `box` of a frame."""

    box: Box
    rgb: Array
    error: Array  # the expected squared error
    coverage: Array  # the fraction of `rgb` that some frame or reference shows


def compute_squared_gradient(gray: Array) -> Array:
    dx, dy = (cv2.Sobel(gray, -1, order, 1 - order, ksize=1, scale=0.5) for order in (1, 0))
    return dx * dx + dy * dy


@dataclass(frozen=True, eq=False)
class Window:
    """The part of `region` inside the letterbox bars. The arrays cover `box`."""

    region: InpaintRegion
    box: Box
    pixels: Array
    hole_mask: BoolMask
    scale: int  # `FrameReader.pixel_scale`

    @cached_property
    def depth(self) -> Array:
        """The distance to the nearest valid pixel, in units of `scale`."""
        return np.minimum(compute_distance_transform(~self.hole_mask), max(self.box.size)) / np.float32(self.scale)

    @cached_property
    def is_thin(self) -> bool:
        return bool(self.depth.max() <= MAX_THIN_DEPTH)

    @cached_property
    def ring_mask(self) -> BoolMask:
        return dilate_mask(self.hole_mask, RING_WIDTH * self.scale, square=True) & ~self.hole_mask

    @cached_property
    def interpolation(self) -> Estimate:
        """The fill from this frame alone. Its error grows with depth, and with the boundary's contrast and variance."""
        boundary = dilate_mask(self.hole_mask, self.scale, square=True) & ~self.hole_mask
        smooth_fill = interpolate_inverse_distance(self.pixels, boundary, self.scale)
        rgb = cv2.copyTo(smooth_fill, self.hole_mask.view(np.uint8), self.pixels.copy())
        if (self.hole_mask & ~self.thick_mask).sum() > MIN_THIN_FRACTION * self.hole_mask.sum():
            rgb = interpolate_along_edges(rgb, self.hole_mask)
        gray = to_grayscale(rgb)
        moments = cv2.merge([gray, gray * gray, compute_squared_gradient(gray) * self.scale**2])
        mean, mean_square, contrast = cv2.split(interpolate_inverse_distance(moments, self.ring_mask, 4 * self.scale))
        variance, depth = np.maximum(mean_square - mean * mean, 0), self.depth
        spread = 1 + depth / 4
        error = (contrast + 1e-5) * depth * depth / (spread * np.sqrt(spread)) + 0.5 * variance * depth / (depth + 3)
        error = error if self.ring_mask.any() else self.hole_mask * np.float32(UNKNOWN_ERROR)
        return Estimate(self.box, rgb, error, (~self.hole_mask).astype(np.float32))

    @cached_property
    def interpolated_gray(self) -> Array:
        return to_grayscale(self.interpolation.rgb)

    @cached_property
    def thick_mask(self) -> BoolMask:
        """The parts of the hole that are not thin, with a small margin."""
        return dilate_mask(self.depth > MAX_THIN_DEPTH - 1, (MAX_THIN_DEPTH + 1) * self.scale, square=True)

    def match_boundary(self, rgb: Array, valid_mask: BoolMask) -> tuple[Array, Array]:
        """Return `rgb` plus the membrane that joins it to the frame, and its squared residual interpolated inwards.

        A large residual is an occluder or a misalignment rather than illumination, so its offset decays with depth.
        """
        residual = self.interpolation.rgb - rgb
        values = cv2.merge([residual, compute_squared_norm(residual) / 3])
        values = interpolate_inverse_distance(values, self.ring_mask & valid_mask, 2 * self.scale)
        offset, error = cv2.cvtColor(values, cv2.COLOR_RGBA2RGB), cv2.extractChannel(values, 3)
        gain = MAX_ILLUMINATION_ERROR / (MAX_ILLUMINATION_ERROR + error * self.depth)
        return rgb + multiply_channels(offset, gain), error


def read_crop(video: MaskedVideo, index: int, box: Box) -> tuple[Array, BoolMask]:
    """Return RGB over `box` of frame `index`, and its transparent pixels."""
    has_alpha = video.reader.frames.shape[-1] == 4
    is_transparent = video.reader.read_pixels(index, box)[..., 3] < 0.5 if has_alpha else np.zeros(box.size, bool)
    return video.reader.read_rgb(index, box), is_transparent


def build_windows(video: MaskedVideo, index: int) -> list[Window]:
    """Return a window for each region of frame `index` that does not lie wholly on a letterbox bar."""
    windows = []
    for region in video.get_regions(index):
        if min((box := region.box.intersect(video.content_box)).size) > 0:
            rgb, is_transparent = read_crop(video, index, box)
            hole_mask = region.crop_repaint_mask(box) | is_transparent
            windows.append(Window(region, box, rgb, hole_mask, video.reader.pixel_scale))
    return windows


def paste_overlap(target: Array, target_box: Box, source: Array, source_box: Box) -> None:
    """Copy `source` into `target` where their boxes overlap."""
    if min((overlap := target_box.intersect(source_box)).size) > 0:
        target[overlap.relative_to(target_box).slices] = source[overlap.relative_to(source_box).slices]


def compose_crop(video: MaskedVideo, index: int, box: Box, estimates: Iterable[Estimate]) -> Estimate:
    """Return `box` of frame `index`, with `estimates`, which cover all of its regions, pasted over it."""
    rgb, is_transparent = read_crop(video, index, box)
    transparency = is_transparent.astype(np.float32)
    crop = Estimate(box, rgb, transparency * UNKNOWN_ERROR, 1 - transparency)
    for estimate in estimates:
        for target, source in zip(crop[1:], estimate[1:], strict=True):
            paste_overlap(target, box, source, estimate.box)
    return crop
