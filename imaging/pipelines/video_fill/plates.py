"""A plate is the background in one box of a keyframe, blended from the sources that show it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...core.arrays import multiply_channels
from ...core.geometry import Box, get_size, scale_size
from ...core.masked_image import remap_masked_image
from ...core.masks import find_bounding_box
from ...core.opencv import cv2
from ...core.push_pull import fill_invalid_pixels
from ...core.resize import resize_image
from ...core.transforms import create_pixel_grid, get_crop_to_image_matrix
from ...core.types import Array
from ...core.warp import warp_perspective
from ...photometric.color_transform import apply_color_transform
from .cameras import compose_camera_with_homography, get_plane_homography, project_points
from .consensus import ConsensusWeights
from .sources import SourceFrame


class Plate(NamedTuple):
    box: Box  # in the keyframe; it may extend past the border
    rgb: Array  # at full resolution
    uncertainty: Array  # on the grid of `ConsensusWeights`, as is `projective_depth`
    projective_depth: Array | None


def build_plate(
    box: Box, sources: Sequence[SourceFrame], cameras: Sequence[Array], consensus: ConsensusWeights
) -> Plate:
    """Warp `sources` to `box` of the keyframe at full resolution, and blend them by `consensus`."""
    grid, coarse_depths = create_pixel_grid(box.size), consensus.projective_depth
    depths = np.zeros(box.size, np.float32) if coarse_depths is None else resize_image(coarse_depths, box.size)
    rgb_sum, weight_sum = np.zeros((*box.size, 3), np.float32), np.full(box.size, 1e-9, np.float32)
    for source, camera, weight, offset in zip(sources, cameras, consensus.weights, consensus.offsets, strict=True):
        weight = resize_image(weight, box.size)
        if support := find_bounding_box(weight > 0):
            camera = compose_camera_with_homography(source.homography @ camera, get_crop_to_image_matrix(box, box.size))
            points = project_points(camera, grid[support.slices], depths[support.slices])
            rgb, valid_mask = remap_masked_image(source.masked_image, points)
            rgb = apply_color_transform(rgb, source.color_transform) + resize_image(offset, box.size)[support.slices]
            weight = weight[support.slices] * valid_mask
            rgb_sum[support.slices] += multiply_channels(rgb, weight)
            weight_sum[support.slices] += weight
    rgb = fill_invalid_pixels(multiply_channels(rgb_sum, 1 / weight_sum), weight_sum > 1e-4, 4)
    return Plate(box, rgb, consensus.uncertainty, coarse_depths)


def warp_plate(plate: Plate, camera: Array, box: Box) -> tuple[Array, Array]:
    """Return the plate's RGB and uncertainty over `box` of a frame. `camera` maps that frame to the keyframe."""
    coarse_size = scale_size(box.size, len(plate.uncertainty) / len(plate.rgb))
    coarse_camera, full_camera = (
        compose_camera_with_homography(
            np.linalg.inv(get_crop_to_image_matrix(plate.box, get_size(values))) @ camera,
            get_crop_to_image_matrix(box, size),
        )
        for values, size in ((plate.uncertainty, coarse_size), (plate.rgb, box.size))
    )
    # The coarse maps are smooth, so their own parallax is ignored.
    coarse_homography = get_plane_homography(coarse_camera, 0)
    uncertainty = resize_image(warp_perspective(plate.uncertainty, coarse_homography, coarse_size), box.size)
    if plate.projective_depth is None:
        return warp_perspective(plate.rgb, get_plane_homography(full_camera, 0), box.size, bicubic=True), uncertainty
    depths = resize_image(warp_perspective(plate.projective_depth, coarse_homography, coarse_size), box.size)
    points = project_points(full_camera, create_pixel_grid(box.size), depths)
    return cv2.remap(plate.rgb, points, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE), uncertainty
