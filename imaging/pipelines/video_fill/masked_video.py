"""A video with its regions, and the views of it that exclude them."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ...core.geometry import Box, Size
from ...core.mask_components import mask_out_regions
from ...core.masked_image import MaskedImage
from ...core.masks import InpaintRegion
from ...core.morphology import erode_mask
from ...core.opencv import cv2
from ...core.resize import resize_image
from ...core.transforms import get_resize_matrix, to_homogeneous, transform_points
from ...core.types import Array, BoolMask
from ...core.validation import CHECK_SOURCE_HINT, validate_finite
from .frame_reader import FrameReader
from .letterbox import detect_letterbox, fill_outside_box
from .margins import PackedRegion
from .proxy_frame import ProxyFrame

CACHE_SIZE = 64  # unpacked regions and proxy masks, which spans the usual distance between a frame and its sources
MAX_PROBE_COUNT = 400
LETTERBOX_SAMPLE_COUNT = 6  # frames
VISIBILITY_MARGIN = 2  # proxy pixels around a region that do not count as visible


def compute_proxy_valid_mask(size: Size, proxy_size: Size, regions: Sequence[InpaintRegion]) -> BoolMask:
    """Return the pixels at `proxy_size` that overlap none of `regions` of a frame of `size`."""
    valid_mask = np.ones(proxy_size, bool)
    for region in regions:
        box = region.box.rescale(size, proxy_size)
        coverage = region.crop_repaint_mask(box.rescale(proxy_size, size)).astype(np.float32)
        valid_mask[box.slices] &= resize_image(coverage, box.size) == 0
    return valid_mask


class MaskedVideo:
    """The frames of `reader`, and for each the disjoint `regions` whose pixels are never used as a source."""

    def __init__(self, reader: FrameReader, regions: Sequence[Sequence[PackedRegion]]) -> None:
        self.reader, self.regions = reader, [tuple(frame_regions) for frame_regions in regions]
        self.size, self.proxy_size, self.proxy_scale = reader.size, reader.proxy_size, reader.proxy_scale
        unpack = self.unpack_region = lru_cache(CACHE_SIZE)(PackedRegion.unpack_region)
        self.build_proxy_valid_mask = lru_cache(CACHE_SIZE)(
            lambda packed: compute_proxy_valid_mask(reader.size, reader.proxy_size, list(map(unpack, packed)))
        )
        sample_indices = np.unique(np.linspace(0, len(reader) - 1, LETTERBOX_SAMPLE_COUNT).astype(int)).tolist()
        self.content_box, self.bar_color = detect_letterbox(
            self.size, map(self.get_pixels_and_valid_mask, sample_indices)
        )

    def get_regions(self, index: int) -> list[InpaintRegion]:
        return list(map(self.unpack_region, self.regions[index]))

    def get_proxy_valid_mask(self, index: int) -> BoolMask:
        """Return a cached array, which must not be written."""
        return self.build_proxy_valid_mask(self.regions[index])

    def get_pixels_and_valid_mask(self, index: int) -> tuple[Array, BoolMask]:
        mask = self.get_proxy_valid_mask(index).view(np.uint8)
        resized = cv2.resize(mask, self.size[::-1], interpolation=cv2.INTER_NEAREST)
        return self.reader.read_pixels(index), resized.view(bool)

    def get_masked_image(self, index: int) -> MaskedImage:
        """Return frame `index` with its regions and bars invalid. Only crops are read, so it need not be contiguous."""
        image = mask_out_regions(self.reader.read_pixels(index), self.get_regions(index))
        if image.invalid_mask is not None:
            fill_outside_box(image.invalid_mask, self.content_box, True)
        return image

    def build_proxy(self, index: int) -> ProxyFrame:
        pixels = self.reader.read_proxy(index)
        valid_mask = self.get_proxy_valid_mask(index).copy()
        if pixels.shape[2] == 4:
            valid_mask &= pixels[..., 3] >= 0.5
        fill_outside_box(valid_mask, self.get_proxy_content_box(), False, margin=1)
        rgb = cv2.copyTo(pixels[..., :3], valid_mask.view(np.uint8))
        validate_finite(rgb, "frames", CHECK_SOURCE_HINT)
        return ProxyFrame(rgb, valid_mask, self.size)

    def get_proxy_content_box(self) -> Box:
        return self.content_box.rescale(self.size, self.proxy_size)

    def sample_mask_points(self, index: int) -> Array:
        """Return up to `MAX_PROBE_COUNT` [N, 2] points, in frame pixels, evenly spread over the regions of `index`."""
        rows, columns = np.nonzero(~self.get_proxy_valid_mask(index))
        indices = np.linspace(0, len(rows) - 1, min(len(rows), MAX_PROBE_COUNT)).astype(int)
        points = np.c_[columns[indices], rows[indices]].astype(np.float32)
        return transform_points(get_resize_matrix(self.proxy_size, self.size), points)

    def compute_visibility(self, indices: Array, homographies: Array, points: Array) -> BoolMask:
        """Return [frames, N]: whether `homographies` map `points` inside each frame and clear of its regions."""
        projected = get_resize_matrix(self.size, self.proxy_size) @ homographies @ to_homogeneous(points).T
        x, y, depth = projected.swapaxes(0, 1)
        x, y = (np.rint(axis / np.maximum(depth, 1e-3)).astype(int) for axis in (x, y))
        box = self.get_proxy_content_box()
        is_visible = (depth > 0) & (x >= box.left) & (x < box.right) & (y >= box.top) & (y < box.bottom)
        for row, index, flat_indices in zip(is_visible, indices, y * self.proxy_size.width + x, strict=True):
            valid_mask = erode_mask(self.get_proxy_valid_mask(index), VISIBILITY_MARGIN, square=True)
            row &= valid_mask.take(flat_indices, mode="clip")
        return is_visible
