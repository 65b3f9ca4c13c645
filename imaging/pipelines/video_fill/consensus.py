"""The blend weight of each source in a plate, by photo-consistency, and the plate's uncertainty."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ...core.compositing import INVERSE_ERROR_EXPONENT, compute_inverse_error_weights
from ...core.conversion import to_grayscale
from ...core.filters import gaussian_blur
from ...core.geometry import Box, Size
from ...core.morphology import dilate_mask
from ...core.opencv import cv2
from ...core.transforms import create_pixel_grid, get_crop_to_image_matrix
from ...core.types import Array
from ...core.warp import sample_bilinear
from ...photometric.color_transform import apply_color_transform
from ...photometric.seam_offset import compute_membrane_offset
from .cameras import compose_camera_with_homography, project_points
from .plane_sweep import estimate_depth_by_plane_sweep
from .sources import SourceFrame

OUTLIER_THRESHOLD = 0.08  # differences are truncated at this value, which noise does not reach
MAX_SHADING_DIFFERENCE = 0.15  # a smooth difference up to this is illumination, and a larger one is an occluder
MAX_CONFIDENT_INCONSISTENCY = 0.45  # where 1 is an outlier from all sources
SOFTMIN_TEMPERATURE = 0.06  # the added cost that reduces a source's weight to 1/e
COST_PER_FRAME_DISTANCE = 0.003  # in units of inconsistency, for a planar scene
PARALLAX_COST_PER_FRAME_DISTANCE = 0.015
OFFSET_BLOCK_SIZE = 8  # grid pixels; illumination is matched per block, so that a sharp shadow remains an outlier
UNOBSERVED_UNCERTAINTY = 3  # where no source shows the background


class ConsensusWeights(NamedTuple):
    """Maps on a coarse grid over a box of the keyframe."""

    weights: Array  # [sources, H, W]
    offsets: list[Array]  # for each source, the membrane offset that matches it to the keyframe
    uncertainty: Array  # low confidence above 1
    projective_depth: Array | None  # None for a planar scene


def compute_photometric_inconsistency(images: Sequence[Array], validity: Array) -> Array:
    """Return each image's local mean truncated absolute difference from the others, as [sources, H, W] in [0, 1]."""
    sums, channel_weights = np.zeros(validity.shape, np.float32), np.full((1, 3), 1 / (3 * OUTLIER_THRESHOLD))
    for i, j in combinations(range(len(images)), 2):
        difference = cv2.transform(cv2.absdiff(images[i], images[j]), channel_weights)
        sums[[i, j]] += np.minimum(difference, 1) * validity[i] * validity[j]
    return box_blur_stack(sums / np.maximum(validity.sum(0), 1), 5) / (box_blur_stack(validity, 5) + 1e-4)


def box_blur_stack(maps: Array, kernel_size: int) -> Array:
    return np.stack([cv2.blur(values, (kernel_size, kernel_size)) for values in maps])


def compute_consensus_weights(
    box: Box, grid_size: Size, sources: Sequence[SourceFrame], cameras: Sequence[Array], corner_depths: Array
) -> ConsensusWeights:
    """Weight `sources` over `box` by a softmin of their inconsistency and their distance in frames.

    `cameras` map the keyframe, which is the first source, to the aligned proxies. `corner_depths` are its corners'.
    """
    images = [apply_color_transform(source.proxy.rgb, source.color_transform) for source in sources]
    proxies, has_parallax = [source.proxy for source in sources], corner_depths.any()
    grid_cameras = [
        compose_camera_with_homography(proxies[0].full_to_proxy @ camera, get_crop_to_image_matrix(box, grid_size))
        for camera in cameras
    ]
    depths: Array = np.zeros(grid_size, np.float32)
    if has_parallax:
        depths = estimate_depth_by_plane_sweep(
            [
                np.where(proxy.valid_mask, np.abs(to_grayscale(image)), np.nan)
                for proxy, image in zip(proxies, images, strict=True)
            ],
            grid_cameras,
            grid_size,
            corner_depths,
        )
    point_maps = [project_points(camera, create_pixel_grid(grid_size), depths) for camera in grid_cameras]
    validity = np.array(
        [proxy.is_valid_at(points) for proxy, points in zip(proxies, point_maps, strict=True)], np.float32
    )
    warped = [sample_bilinear(image, points) for image, points in zip(images, point_maps, strict=True)]
    offsets = [
        compute_membrane_offset(rgb, warped[0], overlap > 0, OFFSET_BLOCK_SIZE, MAX_SHADING_DIFFERENCE, 3)
        for rgb, overlap in zip(warped, validity * validity[0], strict=True)
    ]
    feather = box_blur_stack(validity, 7) * validity  # towards the edge of each source's valid pixels
    distances = np.array([source.frame_distance for source in sources], np.float32)
    is_frame = np.isfinite(distances)
    cost_per_frame = PARALLAX_COST_PER_FRAME_DISTANCE if has_parallax else COST_PER_FRAME_DISTANCE
    weights, uncertainty = np.zeros_like(validity), np.full(grid_size, UNOBSERVED_UNCERTAINTY, np.float32)
    # References are used only where the frames leave a high uncertainty.
    for indices in map(np.flatnonzero, [is_frame] if is_frame.all() else [is_frame, ~is_frame]):
        errors = compute_photometric_inconsistency([warped[i] + offsets[i] for i in indices], validity[indices])
        costs = errors + cost_per_frame * np.minimum(distances[indices], 60)[:, None, None]
        costs = np.exp(costs / (SOFTMIN_TEMPERATURE * INVERSE_ERROR_EXPONENT)) / (feather[indices] ** 0.5 + 1e-4)
        group_weights = compute_inverse_error_weights(costs) * validity[indices]
        alpha = cv2.blur(dilate_mask(uncertainty > 0.8, 2, square=True).astype(np.float32), (5, 5)) * validity[
            indices
        ].max(0)
        weights *= 1 - alpha
        weights[indices] = group_weights * alpha
        inconsistency = gaussian_blur((group_weights * errors).sum(0), 2) * is_frame[indices[0]]
        uncertainty += (inconsistency / MAX_CONFIDENT_INCONSISTENCY - uncertainty) * alpha
    return ConsensusWeights(weights, offsets, uncertainty, depths if has_parallax else None)
