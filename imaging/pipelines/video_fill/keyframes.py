"""One keyframe's plates, and the camera that maps each nearby frame to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ...core.arrays import compute_squared_norm
from ...core.geometry import Box, Size, compute_geometric_mean_side, limit_area, merge_overlapping_boxes
from ...core.transforms import (
    create_pixel_grid,
    get_box_center,
    get_box_corners,
    get_crop_to_image_matrix,
    transform_points,
)
from ...core.types import Array, BoolMask
from ...photometric.seam_offset import BOUNDARY_MARGIN
from .cameras import (
    MAX_PLANAR_RESIDUAL,
    Correspondences,
    compose_camera_with_homography,
    fit_cameras,
    fit_planar_scene,
    reconstruct_plane_plus_parallax,
)
from .consensus import UNOBSERVED_UNCERTAINTY, compute_consensus_weights
from .masked_video import MaskedVideo
from .plates import Plate, build_plate
from .proxy_frame import ProxyFrame
from .references import RegisteredReferences
from .selection import choose_sources
from .sources import RegisteredImage, SourceFrame, align_source
from .tracking import Shot

GRID_RESOLUTION = 110  # sources are compared on a grid of at most this many pixels squared
INITIAL_SOURCE_COUNT = 5
MIN_STILL_FRACTION = 0.3  # of the corners, for the camera to count as fixed
MAX_UNCERTAIN_FRACTION = 0.003  # of a plate; above it, the remaining sources are added
PROBE_GRID_SIZE = Size(28, 28)

type RegionIndex = tuple[int, Box]  # a frame's index, and the box of one of its regions


def transform_box(box: Box, homography: Array, margin: int, size: Size) -> Box:
    """Return the bounding box of `box` under `homography`, up to half a frame of `size` outside it, plus `margin`."""
    corners = transform_points(homography, get_box_corners(box))
    corners = corners.clip(-np.array(size[::-1]) / 2, 1.5 * np.array(size[::-1]))
    (left, top), (right, bottom) = np.floor(corners.min(0)).tolist(), np.ceil(corners.max(0)).tolist()
    return Box(int(top) - margin, int(left) - margin, int(bottom) + margin, int(right) + margin)


@dataclass(eq=False)
class Keyframe:
    video: MaskedVideo
    shot: Shot
    frame_index: int
    distant_frames: set[int]
    references: RegisteredReferences
    source_cache: dict[int, SourceFrame | None] = field(default_factory=dict)

    @property
    def corners(self) -> Array:
        return self.shot.frames[self.frame_index].points

    @cached_property
    def proxy(self) -> ProxyFrame:
        return self.video.build_proxy(self.frame_index)

    @cached_property
    def initial_sources(self) -> list[SourceFrame]:
        """The keyframe itself, and then each reference that aligns to it."""
        image, is_tracked = self.video.get_masked_image(self.frame_index), np.zeros(len(self.corners), bool)
        nearest = (
            min(registrations, key=lambda reference: abs(reference.frame_index - self.frame_index))
            for registrations in filter(None, self.references)
        )
        aligned = (align_source(reference, self.shot, self.frame_index, self.proxy) for reference in nearest)
        return [
            SourceFrame(image, self.proxy, np.eye(3), np.eye(3, 7), self.corners, is_tracked, 0),
            *filter(None, aligned),
        ]

    def get_source(self, index: int) -> SourceFrame | None:
        if index not in self.source_cache:
            image = RegisteredImage(self.video.get_masked_image(index), self.video.build_proxy(index), index, np.eye(3))
            self.source_cache[index] = align_source(
                image, self.shot, self.frame_index, self.proxy, abs(index - self.frame_index)
            )
        return self.source_cache[index]

    def build_local_correspondences(
        self, box: Box, starts: Sequence[Array], ends: Sequence[Array], weights: Sequence[Array]
    ) -> Correspondences:
        """Convert [N, 2] `starts` and `ends`, which broadcast, to proxy pixels about the center of `box`.

        `weights` fall with distance from `box`, since lens distortion and rolling shutter make a camera valid locally.
        """
        center, side_length = get_box_center(box), compute_geometric_mean_side(box.size)
        proximity = 0.05 + 1 / (1 + compute_squared_norm(self.corners - center) / side_length**2)
        local_starts, local_ends = (
            (points - center) / self.video.proxy_scale for points in np.broadcast_arrays(starts, ends)
        )
        return Correspondences(local_starts, local_ends, np.array(weights, float) * proximity)

    def convert_camera_to_pixels(self, box: Box, camera: Array) -> Array:
        """Convert `camera` from the coordinates of `build_local_correspondences` to pixels of the full frame."""
        x, y = get_box_center(box)
        local_to_frame = np.array([[self.video.proxy_scale, 0, x], [0, self.video.proxy_scale, y], [0, 0, 1]])
        return compose_camera_with_homography(local_to_frame @ camera, np.linalg.inv(local_to_frame))

    def find_still_corners(self, sources: Sequence[SourceFrame]) -> BoolMask | None:
        """Return the corners that stay in place in all frames of `sources`, or None if the camera is not fixed."""
        is_still, is_tracked = np.ones(len(self.corners), bool), np.zeros(len(self.corners), bool)
        for source in (source for source in sources if math.isfinite(source.frame_distance)):
            shifts = compute_squared_norm(transform_points(source.homography, source.points) - self.corners)
            is_still &= ~source.is_tracked | (shifts < (MAX_PLANAR_RESIDUAL * self.video.proxy_scale) ** 2)
            is_tracked |= source.is_tracked
        is_still &= is_tracked
        return is_still if is_still.sum() > MIN_STILL_FRACTION * len(is_still) else None

    def reconstruct_scene(
        self, box: Box, sources: Sequence[SourceFrame], is_planar: bool = False
    ) -> tuple[list[Array], Array, Array]:
        """Return the cameras of `sources` around `box`, and each corner's projective depth and confidence."""
        # Before a fixed camera, what moves, such as clouds or water, is neither its motion nor parallax.
        is_still = self.find_still_corners(sources)
        is_usable = np.ones(len(self.corners), bool) if is_still is None else is_still
        weights = [source.is_tracked & is_usable for source in sources]
        correspondences = self.build_local_correspondences(
            box, [self.corners], [source.points for source in sources], weights
        )
        reconstruct = fit_planar_scene if is_planar or is_still is not None else reconstruct_plane_plus_parallax
        cameras, depths, confidences = reconstruct(correspondences)
        return [self.convert_camera_to_pixels(box, camera) for camera in cameras], depths, confidences * is_usable

    def fit_local_homography(self, box: Box, index: int) -> Array:
        """Return the homography from `box` of this keyframe to frame `index`, without the drift of the shot's chain."""
        if index == self.frame_index or (source := self.get_source(index)) is None:
            return self.shot.chain_homographies(self.frame_index, [index])[0]
        return source.homography @ self.reconstruct_scene(box, [source], is_planar=True)[0][0][:, :3]

    def reconstruct_plate(self, box: Box, frame_indices: list[int]) -> tuple[Plate, Array, Array]:
        """Return the plate over `box` for `frame_indices`, and each corner's projective depth and confidence."""
        sources = [*self.initial_sources]
        probes = transform_points(get_crop_to_image_matrix(box, PROBE_GRID_SIZE), create_pixel_grid(PROBE_GRID_SIZE))
        source_indices = choose_sources(
            self.video, self.shot, self.frame_index, frame_indices, self.distant_frames, probes.reshape(-1, 2)
        )
        grid_size = limit_area(box.size, GRID_RESOLUTION, max_scale=1 / self.video.proxy_scale)
        for indices in (source_indices[:INITIAL_SOURCE_COUNT], source_indices[INITIAL_SOURCE_COUNT:]):
            sources += filter(None, map(self.get_source, indices))
            cameras, depths, confidences = self.reconstruct_scene(box, sources)
            consensus = compute_consensus_weights(box, grid_size, sources, cameras, depths[confidences > 0.3])
            # More sources fill gaps and reject occluders, but do not resolve an ambiguous depth.
            is_uncertain = consensus.uncertainty > (UNOBSERVED_UNCERTAINTY - 1 if depths.any() else 0.5)
            if len(source_indices) <= INITIAL_SOURCE_COUNT or is_uncertain.mean() < MAX_UNCERTAIN_FRACTION:
                break
        return build_plate(box, sources, cameras, consensus), depths, confidences

    def build_projections(self, box: Box, frame_indices: list[int]) -> tuple[Plate, dict[int, Array]]:
        """Return the plate over `box`, and the camera from each of `frame_indices` to this keyframe."""
        plate, depths, confidences = self.reconstruct_plate(box, frame_indices)
        to_keyframe: Array = np.linalg.inv(self.shot.chain_homographies(self.frame_index, frame_indices))
        tracks = [self.shot.get_tracked_points(self.frame_index, index) for index in frame_indices]
        correspondences = self.build_local_correspondences(
            box,
            [transform_points(matrix, points) for matrix, (points, _) in zip(to_keyframe, tracks, strict=True)],
            [self.corners],
            [confidences * is_tracked for _, is_tracked in tracks],
        )
        cameras = (self.convert_camera_to_pixels(box, camera) for camera in fit_cameras(correspondences, depths))
        return plate, dict(zip(frame_indices, map(compose_camera_with_homography, cameras, to_keyframe), strict=True))

    def group_regions(self, frame_indices: list[int]) -> dict[Box, list[RegionIndex]]:
        """Return disjoint boxes of this keyframe, each with the regions of `frame_indices` that fall inside it."""
        margin = BOUNDARY_MARGIN + math.ceil(3 * self.video.proxy_scale)
        to_keyframe: Array = np.linalg.inv(self.shot.chain_homographies(self.frame_index, frame_indices))
        return merge_overlapping_boxes(
            ((index, region.box), transform_box(region.box, homography, margin, self.video.size))
            for index, homography in zip(frame_indices, to_keyframe, strict=True)
            for region in self.video.regions[index]
        )
