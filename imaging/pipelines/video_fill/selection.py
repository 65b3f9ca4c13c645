"""Selecting a shot's keyframes, and the source frames that show the background behind their regions."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ...core.progress import check_cancellation
from ...core.types import Array, BoolMask
from .masked_video import MaskedVideo
from .tracking import Shot

MIN_SPACING, MAX_SPACING = 5, 20  # frames between keyframes
CROSSFADE_FRAME_COUNT = 4  # between consecutive keyframes
MIN_TRACKED_FRACTION = 0.5  # of the corners, from the first to the last frame of a keyframe's segment
MAX_SOURCE_COUNT = 8
CANDIDATE_OFFSETS = (2, 4, 6, 9, 12, 16, 20, 25, 32, 40, 50, 64, 80)
HALF_WEIGHT_FRAME_DISTANCE = 20


def choose_keyframes(shot: Shot) -> dict[int, dict[int, float]]:
    """Return {keyframe index: {frame index: weight}}. Each frame has one or two keyframes, whose weights sum to 1."""
    start, segments = shot.span.start, []
    while start < shot.span.stop:
        stop = min(start + MAX_SPACING, shot.span.stop)
        min_tracked_count = MIN_TRACKED_FRACTION * len(shot.frames[start].ids)
        while stop > start + MIN_SPACING and shot.get_tracked_points(start, stop - 1)[1].sum() < min_tracked_count:
            stop -= 1
        segments.append(range(start, stop))
        start = stop
    keyframe_indices = (segment[len(segment) // 2] for segment in segments)
    weights = {index: dict.fromkeys(segment, 1.0) for index, segment in zip(keyframe_indices, segments, strict=True)}
    for (earlier_weights, earlier), (later_weights, later) in pairwise(zip(weights.values(), segments, strict=True)):
        radius = min(CROSSFADE_FRAME_COUNT, len(earlier), len(later)) // 2
        for step, index in enumerate(range(later.start - radius, later.start + radius), 1):
            later_weights[index] = step / (2 * radius + 1)
            earlier_weights[index] = 1 - later_weights[index]
    return weights


def select_frames_greedy_set_cover(
    keyframe_index: int, candidates: Array, visibility: BoolMask, point_weights: Array, decay: float
) -> list[int]:
    """Select frames from `candidates` by greedy weighted set cover of [candidates, N] `visibility`.

    Each selected frame multiplies the `point_weights` of the points that it shows by `decay`.
    """
    frame_weights = 1 / (1 + np.abs(candidates - keyframe_index) / HALF_WEIGHT_FRAME_DISTANCE)
    coverage, selected = visibility.astype(np.float32), list[int]()
    point_weights = point_weights / (coverage.mean(0) + 0.1)
    while len(selected) < MAX_SOURCE_COUNT and (gains := coverage @ point_weights * frame_weights).max() > 0:
        best = int(gains.argmax())
        selected.append(int(candidates[best]))
        point_weights = point_weights * np.where(visibility[best], decay, 1)
        # Neighboring frames have the same occluders and no parallax.
        frame_weights = frame_weights * np.minimum(np.abs(candidates - candidates[best]) / 8, 1)
    return selected


def select_distant_frames(video: MaskedVideo, shot: Shot, keyframe_indices: Sequence[int]) -> dict[int, set[int]]:
    """Return, for each keyframe, frames at any distance that show some of its masked background.

    Each keyframe's selection is propagated to the next, forwards and then backwards, so the time is linear.
    """
    distant_frames: dict[int, set[int]] = {index: set() for index in keyframe_indices}
    probes = {index: video.sample_mask_points(index).astype(np.float32) for index in keyframe_indices}
    for indices, previous in ((keyframe_indices, shot.span[0]), (keyframe_indices[::-1], shot.span[-1])):
        selected: list[int] = []
        for index in indices:
            check_cancellation()
            candidates = np.unique([*selected, *range(min(previous, index), max(previous, index) + 1)])
            visibility = video.compute_visibility(candidates, shot.chain_homographies(index, candidates), probes[index])
            selected = select_frames_greedy_set_cover(index, candidates, visibility, np.ones(len(probes[index])), 0)
            distant_frames[index].update(selected)
            previous = index
    return distant_frames


def choose_sources(
    video: MaskedVideo,
    shot: Shot,
    keyframe_index: int,
    frame_indices: list[int],
    distant_frames: set[int],
    points: Array,
) -> list[int]:
    """Return frames that together show the keyframe's [N, 2] `points` several times, nearby frames first.

    A point that is visible in all of `frame_indices` is not filled, and has little weight.
    """
    nearby = {keyframe_index + sign * offset for offset in CANDIDATE_OFFSETS for sign in (-1, 1)}
    candidates = np.array(
        [index for index in sorted((nearby | distant_frames) - {keyframe_index}) if index in shot.span]
    )
    if len(candidates) == 0:
        return []
    visibility, frame_visibility = (
        video.compute_visibility(indices, shot.chain_homographies(keyframe_index, indices), points)
        for indices in (candidates, np.array(frame_indices))
    )
    return select_frames_greedy_set_cover(
        keyframe_index, candidates, visibility, np.where(frame_visibility.all(0), 0.02, 1), 0.3
    )
