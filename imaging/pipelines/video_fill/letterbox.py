"""Detecting the black bars of a letterboxed or pillarboxed video, which do not move with the scene."""

from collections.abc import Iterable

import numpy as np

from ...core.geometry import Box, Size
from ...core.types import Array, BoolMask

MAX_BAR_LEVEL = 0.09  # limited-range video has its black at 16 of 255
MAX_BAR_DEVIATION = 0.025  # compression noise on a bar
MAX_OUTLIER_FRACTION = 0.03  # of one line of a bar
# Within `EDGE_LINE_COUNT` lines of a bar, `MIN_EDGE_FRACTION` of one line must differ from it by `MIN_EDGE_STEP`.
EDGE_LINE_COUNT, MIN_EDGE_FRACTION, MIN_EDGE_STEP = 4, 0.2, 0.07
MIN_BAR_THICKNESS = 2  # lines
SAMPLES_PER_LINE = 32  # in each frame


def measure_bar_thickness(levels: Array, valid_mask: BoolMask) -> int:
    """Count the bar's lines in [lines from the border, samples] `levels`. A bar, unlike a dark sky, ends in a step."""
    if not valid_mask[0].any() or (black := np.median(levels[0][valid_mask[0]])) > MAX_BAR_LEVEL:
        return 0
    outlier_fractions, edge_fractions = (
        ((np.abs(levels - black) > threshold) & valid_mask).sum(1) / (valid_mask.sum(1) + 1e-9)
        for threshold in (MAX_BAR_DEVIATION, MIN_EDGE_STEP)
    )
    end = int((outlier_fractions > MAX_OUTLIER_FRACTION).argmax())
    if end < MIN_BAR_THICKNESS or edge_fractions[end : end + EDGE_LINE_COUNT].max() < MIN_EDGE_FRACTION:
        return 0
    return int(np.flatnonzero(valid_mask[:end].any(1))[-1]) + 1  # a line that is always masked may be content


def fill_outside_box(image: Array, box: Box, value: Array | bool, margin: int = 0) -> None:
    """Set `image` to `value` outside `box`, in place, and for `margin` pixels inside each side that lies in `image`."""
    for lines, span in zip((image, image.swapaxes(0, 1)), box.slices, strict=True):
        if span.start > 0:
            lines[: span.start + margin] = value
        if span.stop < len(lines):
            lines[max(span.stop - margin, 0) :] = value


def detect_letterbox(size: Size, frames: Iterable[tuple[Array, BoolMask]]) -> tuple[Box, Array]:
    """Return the box inside the bars that a few `frames` of `size` have in common, and the bars' RGB color.

    Each frame is (pixels, valid mask). Without bars, the box is the whole frame.
    """
    y_step, x_step = (length // SAMPLES_PER_LINE + 1 for length in size)
    samples = [
        [(values[:, ::x_step].copy(), values[::y_step].swapaxes(0, 1).copy()) for values in frame] for frame in frames
    ]
    axes = [
        (np.hstack([pixels[axis] for pixels, _ in samples]), np.hstack([masks[axis] for _, masks in samples]))
        for axis in (0, 1)
    ]
    sides = [(lines[::direction], valid_mask[::direction]) for lines, valid_mask in axes for direction in (1, -1)]
    top, bottom, left, right = thicknesses = [measure_bar_thickness(lines[..., 1], mask) for lines, mask in sides]
    bar_pixels = np.vstack([lines[:end][mask[:end]] for (lines, mask), end in zip(sides, thicknesses, strict=True)])
    color = np.median(bar_pixels[:, :3], 0) if len(bar_pixels) else np.zeros(3, np.float32)
    content_box = Box(top, left, size.height - bottom, size.width - right)
    return content_box if min(content_box.size) > 0 else Box.from_size(size), color
