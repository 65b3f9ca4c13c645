"""Stitch Hint: placing ControlNet hints on the canvas as the target and its references were placed."""

import numpy as np
import torch

from ...core.batches import get_batch_item
from ...core.conversion import to_array
from ...core.geometry import Size, get_size
from ...core.masked_image import MaskedImage
from ...core.placement import PANEL_SIZE_MULTIPLE, pad_to_panel, sample_crop
from ...core.progress import track_progress
from ...core.types import Array
from ...core.validation import validate_batch_size, validate_images
from .layout import Layout
from .reference_panel import ReferencePanel


def build_hint_canvases(hint: torch.Tensor, layout: Layout, reference_hint: torch.Tensor | None = None) -> torch.Tensor:
    """Return a hint for each canvas. A reference without one is black, which the sampler reads as no hint."""
    hints = to_array(validate_images(hint, "hint")[..., :3])
    validate_batch_size("hint", len(hints), "target", layout.image_count)
    validate_hint_shape(hints[0], layout.targets[0].placement.image_size, "hint", "target")
    left_hints = (
        hints[:0] if reference_hint is None else to_array(validate_images(reference_hint, "reference_hint"))[..., :3]
    )
    references = list(dict.fromkeys(view.reference for target in layout.targets for view in target.views))
    if len(left_hints) > len(references):
        raise ValueError(
            f"`reference_hint` has {len(left_hints)} images but `layout` has {len(references)} references. "
            "Give at most one for each."
        )
    hint_by_reference, canvases = dict(zip(references, left_hints, strict=False)), []
    min_value = min(0, *(float(image.min()) for image in (hints, *left_hints)))  # an inpainting hint masks with -1
    for index, target in zip(layout.image_indices, track_progress(layout.targets), strict=True):
        right = pad_to_panel(
            sample_crop(get_batch_item(hints, index), target.placement, min_value), target.placement, 0
        )
        lefts = [place_reference_hint(hint_by_reference.get(view.reference), view, min_value) for view in target.views]
        canvases += [np.hstack([left, right]) for left in lefts] or [right]
    return torch.from_numpy(np.stack(canvases))


def place_reference_hint(hint: Array | None, view: ReferencePanel, min_value: float) -> Array:
    """Return the left panel for `hint`, warped or scaled as the reference of `view` is, in [`min_value`, 1]."""
    if hint is None:
        return np.zeros((*view.placement.panel_size, 3), np.float32)
    validate_hint_shape(hint, view.reference.size, "reference_hint", "reference")
    if view.is_warped:
        return view.pad_warped(view.warp_to_target(MaskedImage(hint)), 0).clip(min_value, 1)
    return pad_to_panel(sample_crop(hint, view.reference_placement, min_value), view.reference_placement, 0)


def validate_hint_shape(hint: Array, image_size: Size, name: str, image_name: str) -> None:
    size = get_size(hint)
    # Preprocessors round each side to a multiple of 64, in the hint's pixels. A small hint gets less tolerance.
    tolerance = min(PANEL_SIZE_MULTIPLE, min(size) / 10) * min(1, image_size.height / size.height)
    if not size.has_same_aspect_ratio(image_size, max(tolerance, 1)):
        raise ValueError(
            f"`{name}` is {size} but the {image_name} is {image_size}, a different shape. "
            f"Make the hint from the whole {image_name} image, not from the canvas or a crop."
        )
