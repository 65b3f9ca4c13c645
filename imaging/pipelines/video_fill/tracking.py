"""KLT tracking through a video, which gives the camera's motion and the shot boundaries."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...core.geometry import Box
from ...core.opencv import cv2
from ...core.progress import track_progress
from ...core.types import Array, BoolMask
from ...registration.features import Matches
from ...registration.homography import fit_homography
from .masked_video import MaskedVideo
from .proxy_frame import ProxyFrame, detect_new_corners, has_same_texture, track_points

PROGRESS_FRACTION = 0.2  # of a fill's time
REDETECTION_FRACTION = 0.85  # corners are detected again when only this fraction remains


class FrameTracks(NamedTuple):
    """The corners of one frame. A corner keeps its id for as long as it is tracked, and `ids` ascend."""

    ids: Array
    points: Array
    pose: Array  # the homography from the shot's first frame, with determinant 1


@dataclass(frozen=True, eq=False)
class Shot:
    """The frames between two cuts, by their index in the video."""

    frames: dict[int, FrameTracks]

    @property
    def span(self) -> range:
        first = next(iter(self.frames))
        return range(first, first + len(self.frames))

    def chain_homographies(self, start: int, ends: Array | list[int]) -> Array:
        """Return [N, 3, 3] homographies from frame `start` to `ends`. They accumulate error, and need refinement."""
        return np.array([self.frames[end].pose for end in ends]) @ np.linalg.inv(self.frames[start].pose)

    def get_tracked_points(self, start: int, end: int) -> tuple[Array, BoolMask]:
        """Return the [N, 2] positions in frame `end` of the corners of frame `start`, and which were tracked."""
        source, target = self.frames[start], self.frames[end]
        _, source_indices, target_indices = np.intersect1d(source.ids, target.ids, True, return_indices=True)
        points, is_tracked = source.points.copy(), np.zeros(len(source.ids), bool)
        points[source_indices], is_tracked[source_indices] = target.points[target_indices], True
        return points, is_tracked


def estimate_frame_motion(
    previous: ProxyFrame, current: ProxyFrame, points: Array, initial_homography: Array
) -> tuple[Array, Array, BoolMask] | None:
    """Return the homography, the tracked `points` and which were tracked, or None if the frames do not match."""
    tracked, is_tracked = track_points(previous, current, points, initial_homography, max_level=2)
    homography = fit_homography(
        Matches(points, tracked).select_subset(is_tracked),
        Box.from_size(previous.full_size),
        previous.proxy_scale,
        fast=True,
    )
    is_reliable = homography is not None and is_tracked.mean() > 0.5
    homography = initial_homography if homography is None else homography
    is_match = is_reliable or has_same_texture(previous, current.warp_to_proxy(homography, previous))
    return (homography, tracked, is_tracked) if is_match else None


def estimate_translation(previous: ProxyFrame, current: ProxyFrame) -> Array:
    """Return the homography of a translation too large for the tracker, by phase correlation."""
    (x, y), _ = cv2.phaseCorrelate(*(proxy.texture.astype(np.float32) - 128 for proxy in (previous, current)))
    return np.array([[1, 0, x * previous.proxy_scale], [0, 1, y * previous.proxy_scale], [0, 0, 1]])


def detect_shots(video: MaskedVideo) -> list[Shot]:
    """Track corners through `video`, and start a new shot wherever no motion matches two consecutive frames."""
    shots: list[Shot] = []
    ids: Array = np.zeros(0, np.int32)
    points: Array = np.zeros((0, 2), np.float32)
    previous, homography, pose, next_id, detected_count = None, np.eye(3), np.eye(3), 0, 0
    for index in track_progress(range(len(video.reader)), PROGRESS_FRACTION):
        current = video.build_proxy(index)
        motion = previous and (
            estimate_frame_motion(previous, current, points, homography)
            or estimate_frame_motion(previous, current, points, estimate_translation(previous, current))
            or estimate_frame_motion(previous, current, points, np.eye(3))
        )
        if motion:
            homography, tracked, is_tracked = motion
            ids, points = ids[is_tracked], tracked[is_tracked]
            pose = homography @ pose / np.cbrt(np.linalg.det(homography))
        else:
            ids, points, homography, pose = ids[:0], points[:0], np.eye(3), np.eye(3)
            shots.append(Shot({}))
        if len(ids) <= REDETECTION_FRACTION * detected_count or index % 8 == 0:
            corners = detect_new_corners(current, points)
            ids, points = np.r_[ids, np.arange(next_id, next_id + len(corners), dtype=np.int32)], np.r_[points, corners]
            next_id, detected_count = next_id + len(corners), len(ids)
        shots[-1].frames[index], previous = FrameTracks(ids, points, pose), current
    return shots
