"""Propagating pixels from frame to frame along completed flow, forwards and backwards, with their expected error."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...core.arrays import multiply_channels
from ...core.conversion import to_grayscale
from ...core.geometry import Box
from ...core.opencv import cv2
from ...core.progress import check_cancellation
from ...core.types import Array
from .flow_completion import FlowField, create_box_grid, estimate_flow_fields
from .masked_video import MaskedVideo
from .tracking import Shot
from .windows import UNKNOWN_ERROR, Estimate, Window, build_windows, compose_crop, compute_squared_gradient

# Memory holds one block of frames with its lookahead, whatever the shot's length, at about 64 bytes a window pixel.
MIN_BUFFER_LENGTH, MAX_BUFFER_LENGTH, MAX_BUFFER_PIXEL_COUNT = 8, 64, 10_000_000
LOOKAHEAD_FRACTION = 0.25  # of the buffer
FLOW_ERROR_WEIGHT = 0.3  # of the flow's variance times the squared gradient, in the error that one step adds
MIN_STEP_ERROR = 1e-6


class Propagated(NamedTuple):
    estimate: Estimate
    residual: Array  # the squared residual at the boundary in this frame, interpolated inwards


def warp_estimates(
    video: MaskedVideo, index: int, estimates: Sequence[Estimate], points: Array, box: Box
) -> Estimate | None:
    """Sample frame `index`, with `estimates` over its regions, at `points`, which cover `box` of its neighbor."""
    x, y = cv2.split(points)
    source_box = Box(math.floor(y.min()), math.floor(x.min()), math.ceil(y.max()), math.ceil(x.max()))
    source_box = source_box.expand(5, video.size).intersect(video.content_box)
    if min(source_box.size) == 0:
        return None
    source = compose_crop(video, index, source_box, estimates)
    x, y = x - source_box.left, y - source_box.top
    rgb = cv2.remap(source.rgb, x, y, cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REPLICATE)
    error = cv2.remap(source.error, x, y, cv2.INTER_LINEAR, borderValue=(UNKNOWN_ERROR,))
    return Estimate(box, rgb.clip(0, 1), error, cv2.remap(source.coverage, x, y, cv2.INTER_LINEAR))


def propagate_to_window(
    video: MaskedVideo, source_index: int, sources: Sequence[Estimate], window: Window, points: Array, variance: Array
) -> Propagated | None:
    """Warp the neighboring frame `source_index` to `window`, and add the error of that step."""
    if (warped := warp_estimates(video, source_index, sources, points, window.box)) is None:
        return None
    rgb, residual = window.match_boundary(warped.rgb, warped.error < UNKNOWN_ERROR / 2)
    flow_error = cv2.blur(compute_squared_gradient(to_grayscale(rgb)), (5, 5)) * variance
    error = warped.error + residual + FLOW_ERROR_WEIGHT * flow_error + MIN_STEP_ERROR
    return Propagated(Estimate(window.box, rgb, error, warped.coverage), residual)


def update_state(window: Window, propagated: Propagated | None) -> Estimate:
    """Return what the next frame receives: the valid pixels, and in the hole the better of the two estimates."""
    own = window.interpolation
    if propagated is None:
        return own
    other = propagated.estimate
    ratio = own.error / other.error
    ratio = ratio * ratio
    weight = ratio / (1 + ratio)
    return Estimate(
        window.box,
        own.rgb + multiply_channels(other.rgb - own.rgb, weight),
        own.error + weight * (other.error - own.error),
        own.coverage + weight * (other.coverage - own.coverage),
    )


class Propagator:
    """The two sweeps over one shot. The backward sweep runs on one block at a time, from past the block's end."""

    def __init__(self, video: MaskedVideo, shot: Shot) -> None:
        self.video, self.shot = video, shot
        self.windows: dict[int, list[Window]] = {}
        self.flows: dict[int, dict[Window, FlowField]] = {}  # by the earlier frame of each pair

    def get_windows(self, index: int) -> list[Window]:
        if index not in self.windows:
            self.windows[index] = build_windows(self.video, index)
        return self.windows[index]

    def get_flow(self, index: int, window: Window) -> FlowField:
        if index not in self.flows:
            homography = self.shot.chain_homographies(index, [index + 1])[0]
            windows = self.get_windows(index), self.get_windows(index + 1)
            self.flows[index] = estimate_flow_fields(self.video, index, *windows, homography)
        return self.flows[index][window]

    def sweep_frames(self, indices: range) -> Iterator[list[Propagated | None]]:
        """Yield, for each frame of `indices`, what the frames before it in that order give each of its windows."""
        state: list[Estimate] = []
        for index in indices:
            results: list[Propagated | None] = []
            for window in self.get_windows(index):
                check_cancellation()
                if index == indices.start:
                    results.append(None)
                    continue
                source_index = index - indices.step
                flow, grid = self.get_flow(min(index, source_index), window), create_box_grid(window.box)
                points, variance = flow.map_forward(grid) if source_index > index else flow.map_backward(grid)
                results.append(propagate_to_window(self.video, source_index, state, window, points, variance))
            state = list(map(update_state, self.get_windows(index), results))
            yield results

    def compute_buffer_length(self) -> int:
        area = max(sum(math.prod(region.box.size) for region in self.video.regions[index]) for index in self.shot.span)
        return min(max(MAX_BUFFER_PIXEL_COUNT // (area + 1), MIN_BUFFER_LENGTH), MAX_BUFFER_LENGTH)

    def iterate_frames(self) -> Iterator[list[tuple[Window, list[Propagated]]]]:
        """Yield, for each frame of the shot, its windows with their propagated estimates."""
        span, buffer_length = self.shot.span, self.compute_buffer_length()
        block_length = round(buffer_length * (1 - LOOKAHEAD_FRACTION))
        forward_sweep = self.sweep_frames(span)
        for start in span[::block_length]:
            last = min(start + buffer_length, span.stop) - 1
            backward_results = list(self.sweep_frames(range(last, start - 1, -1)))
            for index in range(start, min(start + block_length, span.stop)):
                pairs = zip(next(forward_sweep), backward_results.pop(), strict=True)
                estimates = ([result for result in pair if result] for pair in pairs)
                yield list(zip(self.get_windows(index), estimates, strict=True))
                self.windows.pop(index - 1, None)
                self.flows.pop(index - 1, None)
