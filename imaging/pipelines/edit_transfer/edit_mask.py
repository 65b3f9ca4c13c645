"""Classifying an edit as local or global, and estimating its feathered mask."""

from typing import NamedTuple

import numpy as np

from ...core.geometry import Box, Size, get_size, merge_overlapping_boxes
from ...core.morphology import compute_distance_transform, dilate_mask
from ...core.opencv import cv2
from ...core.types import Array, BoolMask
from ...photometric.color_correction import has_contrast_or_saturation_change
from ...photometric.grain import GRAIN_CONTEXT_MARGIN
from ...registration.aligned_pair import AlignedPair
from ...registration.similarity import compute_local_ncc
from .change_detection import compute_normalized_residual, detect_changes

FEATHER_FRACTION = 1 / 180  # of the image's longer side
MIN_RESTYLE_RESIDUAL, MIN_SCATTERED_RESTYLE_RESIDUAL = 3.3, 2.2  # of `compute_normalized_residual`
MIN_FULL_FRAME_OVERLAP = 0.7  # a result that covers a smaller fraction of the original is a crop, edited on its own


class EditMask(NamedTuple):
    weight: Array  # [H, W] from 0 to 1, at the size of the aligned pair
    is_global: bool = False
    is_user_mask: bool = False

    def compute_component_boxes(self, image_size: Size) -> list[Box]:
        """Return a box at `image_size` for each group of changes, so that scattered edits cost only their area.

        Each has a margin of `GRAIN_CONTEXT_MARGIN`, and contains none of another group's weight.
        """
        size = get_size(self.weight)
        radius = GRAIN_CONTEXT_MARGIN * size.height // image_size.height + 1
        occupancy = dilate_mask((self.weight > 0).view(np.uint8), radius, square=True)
        stats = cv2.connectedComponentsWithStats(occupancy)[2][1:].tolist()
        boxes = [Box(top, left, top + height, left + width) for left, top, width, height, _ in stats]
        return [box.rescale(size, image_size) for box in merge_overlapping_boxes(enumerate(boxes))]


def estimate_edit_mask(pair: AlignedPair, max_weight: Array) -> EditMask:
    """Return the mask of the edit in `pair`. `max_weight`, from 0 to 1 at `pair.size`, bounds it at each pixel."""
    if (change_mask := detect_local_edit(pair, max_weight > 0)) is None:
        return EditMask(max_weight, is_global=True)
    if pair.overlap_mask.mean() < MIN_FULL_FRAME_OVERLAP:
        max_weight = max_weight * (1 - feather_mask(~pair.overlap_mask))
    return EditMask(np.minimum(feather_mask(extend_beyond_overlap(change_mask, pair.overlap_mask)), max_weight))


def detect_local_edit(pair: AlignedPair, search_mask: BoolMask) -> BoolMask | None:
    """Return the changed pixels of `search_mask`, or None if the edit is global."""
    protected_mask = pair.overlap_mask & ~search_mask
    unchanged_mask = protected_mask if protected_mask.mean() > 0.25 else pair.overlap_mask
    for _ in range(2):  # the second color correction is not biased by the edit's own colors
        corrected = pair.remove_color_drift(pair.result, unchanged_mask, max(pair.size) // 5 + 1)
        change_mask = detect_changes(pair.original, corrected, unchanged_mask, pair.overlap_mask & search_mask)
        if is_global_edit(pair, corrected, change_mask):
            return None
        if not change_mask.any():
            break
        unchanged_mask = pair.overlap_mask & ~dilate_mask(change_mask, 3)
    return change_mask


def is_global_edit(pair: AlignedPair, corrected: Array, change_mask: BoolMask) -> bool:
    """Whether the edit applies to the whole image. `corrected` is `pair.result` without its color drift."""
    unchanged_mask = pair.overlap_mask & ~dilate_mask(change_mask, 4)
    return (
        not unchanged_mask.any()
        or has_contrast_or_saturation_change(pair.original, pair.result, unchanged_mask)
        or compute_normalized_residual(pair.original, corrected, unchanged_mask) > select_restyle_threshold(change_mask)
        or is_mostly_replaced(pair, change_mask)
    )


def select_restyle_threshold(change_mask: BoolMask) -> float:
    """Return the lower threshold if the changes are scattered, as those of a restyle in the same colors are."""
    is_scattered = (compute_distance_transform(change_mask) < max(change_mask.shape) / 16).mean() > 0.5
    return MIN_SCATTERED_RESTYLE_RESIDUAL if is_scattered else MIN_RESTYLE_RESIDUAL


def is_mostly_replaced(pair: AlignedPair, change_mask: BoolMask) -> bool:
    """Whether most of the image changed, and the rest is not a subject that was preserved on a new background."""
    if change_mask.sum() < 0.5 * pair.overlap_mask.sum():
        return False
    correlation, confidence = compute_local_ncc(pair.original, pair.result)
    shared_structure = correlation * confidence * pair.overlap_mask
    return bool(
        shared_structure[~change_mask].sum() < max(0.6 * shared_structure.sum(), 0.02 * pair.overlap_mask.sum())
    )


def extend_beyond_overlap(change_mask: BoolMask, overlap_mask: BoolMask) -> BoolMask:
    """Extend a change that touches the border of `overlap_mask` to the image's border, as a widening cone."""
    is_in_cone = compute_distance_transform(change_mask) <= 1.5 * compute_distance_transform(overlap_mask) + 1
    return change_mask | (~overlap_mask & is_in_cone)


def feather_mask(mask: BoolMask) -> Array:
    """Return 1 inside `mask`, falling linearly to 0 over `FEATHER_FRACTION` of the longer side outside it."""
    return np.clip(1 - compute_distance_transform(mask) / max(FEATHER_FRACTION * max(mask.shape), 1.7), 0, 1)
