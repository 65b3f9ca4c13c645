"""Optical flow between consecutive frames, around their regions only, completed across the holes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...core.arrays import compute_squared_norm
from ...core.conversion import to_grayscale
from ...core.convolution_pyramid import interpolate_inverse_distance
from ...core.geometry import Box, Size, get_size, merge_overlapping_boxes, scale_size
from ...core.morphology import dilate_mask
from ...core.opencv import cv2
from ...core.resize import resize_image
from ...core.transforms import create_pixel_grid, get_crop_to_image_matrix, transform_points
from ...core.types import Array, BoolMask
from ...core.warp import sample_bilinear, warp_by_flow, warp_perspective
from .keyframes import transform_box
from .masked_video import MaskedVideo
from .windows import Window, compute_squared_gradient, paste_overlap

CONTEXT_MARGIN = 10  # proxy pixels around the windows in which flow is estimated
MIN_GRID_SIDE_LENGTH = 32  # OpenCV's DIS crashes on images that are too narrow for its pyramid
PATCH_STRIDE = 3
HOLE_MARGIN = 3  # proxy pixels; nearer a hole, most of a patch is in it, and its flow tends to the camera's
CONTRAST_FLOOR = 2.5  # 8-bit levels; flow counts in proportion to the gradient, since flat areas do not constrain it
HALF_WEIGHT_RESIDUAL = 8  # 8-bit levels; the local warping error at which a flow vector has half its weight


class FlowField(NamedTuple):
    """The motion in `box` of a frame: a point p moves to `homography`(p + flow(p)) in the next frame."""

    box: Box
    homography: Array  # the camera's motion
    values: Array  # [h, w, 3] on a coarse grid: the flow and its local variance, in frame pixels

    def sample_values(self, points: Array) -> tuple[Array, Array]:
        """Return the flow and its variance at [H, W, 2] `points` of the earlier frame."""
        to_grid = np.linalg.inv(get_crop_to_image_matrix(self.box, get_size(self.values)))
        x, y, variance = cv2.split(sample_bilinear(self.values, cv2.transform(points, to_grid[:2])))
        return cv2.merge([x, y]), variance

    def map_forward(self, points: Array) -> tuple[Array, Array]:
        """Return the positions of `points` in the later frame, and their variance."""
        flow, variance = self.sample_values(points)
        return transform_points(self.homography, points + flow), variance

    def map_backward(self, points: Array) -> tuple[Array, Array]:
        """Invert `map_forward` by fixed-point iteration."""
        points = transform_points(np.linalg.inv(self.homography), points)
        flow, variance = self.sample_values(points - self.sample_values(points)[0])
        return points - flow, variance


def sample_flow_input(
    video: MaskedVideo, index: int, windows: Sequence[Window], grid_to_frame: Array, size: Size
) -> tuple[Array, BoolMask]:
    """Return frame `index` on a grid of `size` as uint8 gray with interpolated holes, and where that is no evidence."""
    box = transform_box(Box.from_size(size), grid_to_frame, 2, video.size).intersect(video.content_box)
    if min(box.size) == 0:
        return np.zeros(size, np.uint8), np.ones(size, bool)
    gray, is_thick = to_grayscale(video.reader.read_rgb(index, box)), np.zeros(box.size, np.uint8)
    for window in windows:
        paste_overlap(gray, box, window.interpolated_gray, window.box)
        paste_overlap(is_thick, box, window.thick_mask, window.box)  # interpolation restores a thin hole well enough
    crop_size = scale_size(box.size, 1 / video.proxy_scale)
    matrix = np.linalg.inv(get_crop_to_image_matrix(box, crop_size)) @ grid_to_frame
    gray = warp_perspective(resize_image(gray, crop_size), matrix, size)
    matrix = np.linalg.inv(get_crop_to_image_matrix(box, box.size)) @ grid_to_frame
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    is_missing = cv2.warpPerspective(is_thick, matrix, size[::-1], flags=flags, borderValue=(1,))
    return cv2.convertScaleAbs(gray, alpha=255), is_missing.view(bool)


def estimate_completed_flow(source: Array, target: Array, source_holes: BoolMask, target_holes: BoolMask) -> Array:
    """Return [H, W, 3] DIS flow and its local variance between two aligned uint8 images, interpolated over holes."""
    # Equal content in the holes keeps their edges, which do not move with the scene, from attracting the flow.
    source = cv2.copyTo(target, source_holes.view(np.uint8), source.copy())
    target = cv2.copyTo(source, target_holes.view(np.uint8), target.copy())
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    dis.setFinestScale(0)
    dis.setPatchStride(PATCH_STRIDE)
    flow = dis.calc(source, target, np.empty(0))
    residual = warp_by_flow(target, flow) - source
    contrast = np.sqrt(np.abs(cv2.blur(compute_squared_gradient(source.astype(np.float32)), (3, 3))))
    weight = (contrast + CONTRAST_FLOOR) / (1 + cv2.blur(residual * residual, (3, 3)) / HALF_WEIGHT_RESIDUAL**2)
    weight[dilate_mask(source_holes | target_holes, HOLE_MARGIN, square=True)] = 0
    x, y, mean_square = cv2.split(
        interpolate_inverse_distance(cv2.merge([flow, compute_squared_norm(flow)]), weight, 2)
    )
    return cv2.merge([x, y, np.maximum(mean_square - x * x - y * y, 0)])


def estimate_flow_fields(
    video: MaskedVideo, index: int, windows: Sequence[Window], next_windows: Sequence[Window], homography: Array
) -> dict[Window, FlowField]:
    """Return, for each window of frame `index` and of the next, the flow between the two frames around it."""
    margin, inverse = round(CONTEXT_MARGIN * video.proxy_scale), np.linalg.inv(homography)
    boxes = [(window, transform_box(window.box, np.eye(3), margin, video.size)) for window in windows]
    boxes += [(window, transform_box(window.box, inverse, margin, video.size)) for window in next_windows]
    fields: dict[Window, FlowField] = {}
    for box, members in merge_overlapping_boxes(boxes).items():
        size = Size(*(max(round(length / video.proxy_scale), MIN_GRID_SIDE_LENGTH) for length in box.size))
        grid_to_frame = get_crop_to_image_matrix(box, size)
        source, source_holes = sample_flow_input(video, index, windows, grid_to_frame, size)
        target, target_holes = sample_flow_input(video, index + 1, next_windows, homography @ grid_to_frame, size)
        values = estimate_completed_flow(source, target, source_holes, target_holes)
        x_step, y_step = grid_to_frame[0, 0], grid_to_frame[1, 1]
        values = cv2.transform(values, np.diag([x_step, y_step, x_step * y_step]))
        fields |= dict.fromkeys(members, FlowField(box, homography, values))
    return fields


def create_box_grid(box: Box) -> Array:
    """Return the [H, W, 2] frame coordinates of the pixels of `box`."""
    return cv2.add(create_pixel_grid(box.size), (box.left, box.top, 0, 0))
