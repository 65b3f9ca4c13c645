"""Reading a video one frame or crop at a time, so that a half-precision or HDR video is never copied whole."""

import math

import numpy as np
import torch

from ...core.conversion import to_array
from ...core.dynamic_range import ToneCurve
from ...core.geometry import Box, Size, compute_geometric_mean_side, scale_size
from ...core.opencv import cv2
from ...core.resize import resize_image
from ...core.types import Array

PROXY_RESOLUTION = 360  # motion is measured on proxies of at most this many pixels squared


class FrameReader:
    """[T, H, W, C] `frames`, compressed by `curve` when read. Every stage reads its pixels through this class."""

    def __init__(self, frames: torch.Tensor, curve: ToneCurve) -> None:
        self.frames, self.curve, self.size = frames, curve, Size.from_image(frames)
        pyramid_level = max(math.ceil(math.log2(compute_geometric_mean_side(self.size) / PROXY_RESOLUTION)), 0)
        self.proxy_size = scale_size(self.size, 0.5**pyramid_level)
        self.proxy_scale = self.size.width / self.proxy_size.width
        self.pixel_scale = max(round(self.proxy_scale / 2), 1)  # multiplies lengths that are given for 640x360

    def __len__(self) -> int:
        return len(self.frames)

    def read_pixels(self, index: int, box: Box | None = None) -> Array:
        """Return frame `index`, or `box` of it. It may share memory with the node's input, and must not be written."""
        return self.curve.compress(to_array(self.frames[index][box.slices if box else ...]))

    def read_proxy(self, index: int) -> Array:
        return resize_image(np.ascontiguousarray(self.read_pixels(index)), self.proxy_size)

    def read_rgb(self, index: int, box: Box) -> Array:
        """Return a contiguous RGB copy of `box`, in [0, 1]. NaN, which a masked pixel may hold, becomes 0."""
        rgb = self.read_pixels(index, box)[..., :3].clip(0, 1, order="C")
        return cv2.patchNaNs(rgb, 0)
