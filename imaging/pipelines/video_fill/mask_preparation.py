"""From the node's masks to each frame's regions: packing, repair, and margins."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from ...core.conversion import to_array
from ...core.masks import InpaintRegion, build_inpaint_region
from ...core.progress import check_cancellation, track_progress
from .frame_reader import FrameReader
from .margins import PackedRegion, add_margins, merge_into_disjoint_regions, split_region
from .mask_repair import repair_masks

PROGRESS_FRACTION = 0.05  # of a fill's remaining time
MAX_MASK_FRACTION = 0.98  # of a frame; a larger mask, among smaller ones, is a segmenter's failure


class PreparedMasks(NamedTuple):
    regions: list[list[PackedRegion]]  # for each frame
    repaired_indices: list[int]
    excluded_indices: list[int]  # frames that keep an unmasked object, which is not used as a source


def pack_masks(reader: FrameReader, masks: torch.Tensor) -> list[PackedRegion | None]:
    """Return each frame's mask at the frame's resolution, or None for an empty one. `masks` is [T or 1, h, w]."""
    packed: list[PackedRegion | None] = []
    for index, mask in enumerate(masks):
        check_cancellation()
        if index and np.array_equal(to_array(mask), to_array(masks[index - 1])):
            packed.append(packed[-1])
        else:
            region = build_inpaint_region(to_array(mask), reader.size, 0, 0)
            packed.append(PackedRegion.from_region(region) if region else None)
    return packed * (len(reader) // len(packed))


def replace_full_masks(reader: FrameReader, masks: Sequence[PackedRegion | None]) -> list[PackedRegion | None]:
    """Replace each mask that covers its whole frame by the nearest that does not, if there is one."""
    max_area = MAX_MASK_FRACTION * reader.size.height * reader.size.width
    full_masks = {
        mask
        for mask in set(masks)
        if mask and np.prod(mask.box.size) > max_area and mask.unpack_region().input_mask.sum() > max_area
    }
    usable_indices = np.flatnonzero([mask not in full_masks for mask in masks])
    if len(usable_indices) == 0:
        return list(masks)
    return [
        masks[int(usable_indices[np.abs(usable_indices - index).argmin()])] if mask in full_masks else mask
        for index, mask in enumerate(masks)
    ]


def build_parts(
    reader: FrameReader, indices: Sequence[int], masks: Sequence[PackedRegion], grow: int, blend: int
) -> list[InpaintRegion]:
    """Return the components of the union of `masks`, which the frames at `indices` share, with their margins."""
    if not masks:
        return []
    union = InpaintRegion.merge_regions([mask.unpack_region() for mask in masks])
    np.minimum(union.weight, 1, out=union.weight)
    return [add_margins(reader, indices, part, grow, blend) for part in split_region(union, reader.size)]


def prepare_masks(reader: FrameReader, masks: torch.Tensor, grow: int, blend: int) -> PreparedMasks:
    given_masks = pack_masks(reader, masks)
    usable_masks = replace_full_masks(reader, given_masks)
    filled, excluded = repair_masks(reader, usable_masks)
    frame_masks = [
        ([*filter(None, [mask]), *filled.get(index, [])], excluded.get(index, []))
        for index, mask in enumerate(usable_masks)
    ]
    runs = [list(indices) for _, indices in groupby(range(len(reader)), frame_masks.__getitem__)]
    regions: list[list[PackedRegion]] = []
    for indices in track_progress(runs, PROGRESS_FRACTION):
        filled_masks, excluded_masks = frame_masks[indices[0]]
        parts = build_parts(reader, indices, filled_masks, grow, blend)
        for part in build_parts(reader, indices, excluded_masks, grow, 0):
            parts.append(InpaintRegion(part.box, 0 * part.weight, part.repaint_mask))  # a hole that is never written
        regions += [merge_into_disjoint_regions(reader, parts)] * len(indices)
    repaired = {index for index, mask in enumerate(given_masks) if mask != usable_masks[index]} | filled.keys()
    return PreparedMasks(regions, sorted(repaired), sorted(excluded))
