"""The report for the user: the shots, the frames whose masks were repaired, and where the fill is unsure."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from ...core.geometry import Box
from .mask_preparation import PreparedMasks

MAX_LISTED_RANGE_COUNT = 12


class FrameStatistics(NamedTuple):
    filled_area: int  # pixels
    unsure_area: int
    unsure_box: Box | None


def format_frame_ranges(indices: Sequence[int]) -> str:
    """Format ascending `indices` as "frames 3, 7 to 9"."""
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    texts = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:MAX_LISTED_RANGE_COUNT]]
    remainder = sum(map(len, runs[MAX_LISTED_RANGE_COUNT:]))
    return f"{'frames' if len(indices) > 1 else 'frame'} {', '.join(texts)}" + f" and {remainder} more" * bool(
        remainder
    )


def describe_shot(number: int, span: range, statistics: Sequence[FrameStatistics]) -> str:
    title = f"Shot {number}, {format_frame_ranges(span)}"
    filled_area = sum(statistics[index].filled_area for index in span)
    worst_index = max(span, key=lambda index: statistics[index].unsure_area)
    if (box := statistics[worst_index].unsure_box) is None:
        return f"{title}: {'all of the fill is sure' if filled_area else 'nothing is masked'}."
    fraction = sum(statistics[index].unsure_area for index in span) / filled_area
    unsure_indices = [index for index in span if statistics[index].unsure_area]
    return (
        f"{title}: {max(fraction, 0.01):.0%} of the fill is unsure, in {format_frame_ranges(unsure_indices)}. "
        f"Frame {worst_index} has the most ({box.size} at x {box.left}, y {box.top})."
    )


def format_report(spans: Sequence[range], masks: PreparedMasks, statistics: Sequence[FrameStatistics]) -> str:
    """Return a line for each shot in `spans`, and one for each kind of mask fault. Frames count from 0."""
    lines = [describe_shot(number, span, statistics) for number, span in enumerate(spans, 1)]
    if masks.repaired_indices:
        lines.append(f"The mask was repaired in {format_frame_ranges(masks.repaired_indices)}.")
    if masks.excluded_indices:
        lines.append(
            f"The masked thing also shows, unmasked, in {format_frame_ranges(masks.excluded_indices)}. "
            "It was left there, and not copied into other frames."
        )
    return "\n".join(lines)
