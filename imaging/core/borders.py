"""Stray rows and columns on an image's border, which scanners, decoders and resizes of odd sizes leave."""

from collections.abc import Callable

import numpy as np

from .geometry import Box, get_size
from .placement import Placement, pad_to_panel
from .types import Array

MAX_LINE_COUNT = 3  # on each side; anything thicker is content
MIN_STEP = 0.08  # the median difference between the innermost stray line and the first line of content
MIN_STEP_RATIO = 4  # of that difference to the differences between the next lines of content


def count_stray_lines(lines: Array) -> int:
    """Count the stray lines at the start of [lines, length, channels]: they end in a step along most of a line."""
    if len(lines) < 8 * MAX_LINE_COUNT:
        return 0
    steps = np.quantile(np.abs(np.diff(lines[: 2 * MAX_LINE_COUNT + 1], axis=0)).max(-1), 0.5, 1, method="lower")
    is_step = steps[:MAX_LINE_COUNT] > max(MIN_STEP, MIN_STEP_RATIO * steps[MAX_LINE_COUNT:].max())
    return int(np.flatnonzero(is_step).max(initial=-1)) + 1


def count_opaque_lines(lines: Array) -> int:
    """Count the stray lines at the start of an alpha channel, [lines, length, 1].

    Several lines must be separated from the subject by a transparent one. Otherwise they are a thin part of it.
    """
    limit = max(MAX_LINE_COUNT, min(lines.shape[:2]) // 100)
    first_lines = lines[: limit + 1, limit:-limit, 0]  # without the ends, where the other sides' lines cross
    if first_lines.size and np.median(first_lines[0]) > 0.5 and (is_gap := first_lines.max(1) < MIN_STEP).any():
        return int(is_gap.argmax())
    return int(count_stray_lines(lines) == 1)


def find_content_box(image: Array, count_lines: Callable[[Array], int] = count_stray_lines) -> Box:
    """Return the box of [H, W] or [H, W, C] `image` inside the lines that `count_lines` finds on each side."""
    rows, columns = np.atleast_3d(image), np.atleast_3d(image).swapaxes(0, 1)
    top, left, bottom, right = map(count_lines, (rows, columns, rows[::-1], columns[::-1]))
    return Box(top, left, len(rows) - bottom, len(columns) - right)


def replicate_box_border(image: Array, box: Box) -> Array:
    """Replace each line of `image` outside `box` by the nearest line inside it. Without any, no copy is made."""
    return pad_to_panel(image[box.slices], Placement(get_size(image), box, box, get_size(image)))


def remove_opaque_lines(alpha: Array) -> Array:
    """Return [H, W] `alpha` without stray opaque lines on its border. A transparent margin is kept."""
    box = find_content_box(alpha, count_opaque_lines)
    return alpha if box.size == alpha.shape else np.minimum(replicate_box_border(alpha, box), alpha)
