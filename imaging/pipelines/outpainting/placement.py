"""Place Subject: positioning a cutout or a whole photo on an empty canvas."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ...core.arrays import apply_linear_ramp
from ...core.batches import copy_images
from ...core.borders import find_content_box, replicate_box_border
from ...core.compositing import NEUTRAL_GRAY, alpha_blend
from ...core.geometry import Box, Size, round_up_size
from ...core.placement import Placement, compute_destination_box, pad_to_panel, sample_crop
from ...core.progress import track_progress
from ...core.resize import resize_antialiased
from ...core.types import Array, BoolMask
from ...core.validation import CHECK_SOURCE_HINT, validate_finite
from ...photometric.references import MIN_OPAQUE_ALPHA, Reference, extract_cutout

CANVAS_SIZE_MULTIPLE = 16  # whole latent pixels for every VAE in use, which would otherwise crop the canvas
DEFAULT_OVERLAP = 8


@dataclass(frozen=True, eq=False)
class PlacedSubject:
    """`rgb` and `alpha` cover the placement's source box at full resolution. A whole photo has no `alpha`."""

    rgb: Array
    alpha: Array | None
    placement: Placement
    canvas_size: Size  # as requested; the panel pads it at the right and bottom
    canvas: Array
    mask: BoolMask  # the pixels of the panel that the model paints
    overlap: int  # canvas pixels along a whole photo's border that are repainted

    @property
    def preserves_border(self) -> bool:
        return self.alpha is None and not self.overlap


def place_subjects(
    subjects: Sequence[Reference], canvas_size: Size, overlap: int, **position: float
) -> tuple[torch.Tensor, torch.Tensor, tuple[PlacedSubject, ...]]:
    """Return the canvases, their masks, and what Restore Subject needs. `position` is `scale`, `x` and `y`."""
    placed = tuple(place_subject(subject, canvas_size, overlap, **position) for subject in track_progress(subjects))
    canvases = copy_images([subject.canvas for subject in placed], len(placed))
    masks = copy_images([subject.mask for subject in placed], len(placed))
    return torch.from_numpy(canvases), torch.from_numpy(masks), placed


def place_subject(
    subject: Reference, canvas_size: Size, overlap: int, scale: float, x: float, y: float
) -> PlacedSubject:
    """`scale` 1 fits the subject to `canvas_size`, and `x` and `y` run from 0 to 1 across the free space."""
    rgb, alpha, crop = extract_cutout(subject)
    box = compute_destination_box(crop.size, canvas_size, scale * crop.size.compute_fit_scale(canvas_size), x, y)
    placement = Placement(subject.size, crop, box, round_up_size(canvas_size, CANVAS_SIZE_MULTIPLE))
    if alpha is None:
        # A model would continue a stray line on the photo's border into the scene.
        scaled = sample_crop(replicate_box_border(rgb, find_content_box(rgb)), placement)
        scaled_alpha = compute_overlap_alpha(placement, canvas_size, box.size, overlap)
    else:
        scaled_alpha = resize_antialiased(alpha, box.size, "bilinear")
        scaled = resize_antialiased(alpha_blend(NEUTRAL_GRAY, rgb, alpha), box.size, "bilinear").clip(0, 1)
    validate_finite(scaled, "image", CHECK_SOURCE_HINT)
    mask = pad_to_panel(scaled_alpha < MIN_OPAQUE_ALPHA, placement, True)
    if mask.all():
        raise ValueError(
            f"At `scale`={scale:g} no part of the subject is both opaque and large enough to keep. "
            "Raise `scale`, or check its mask."
        )
    if not mask[Box.from_size(canvas_size).slices].any():
        raise ValueError(
            f"At `scale`={scale:g} the photo fills the canvas, so there is nothing to paint. "
            "Lower `scale`, or connect a cut-out's mask."
        )
    canvas = pad_to_panel(scaled, placement, NEUTRAL_GRAY)
    return PlacedSubject(rgb, alpha, placement, canvas_size, canvas, mask, overlap)


def compute_overlap_alpha(placement: Placement, canvas_size: Size, size: Size, overlap: int) -> Array:
    """Return a photo's alpha at `size`: a ramp over `overlap` canvas pixels from each edge that faces new canvas.

    The outermost quarter of the ramp is 0.
    """
    if not overlap:
        return np.ones(size, np.float32)
    ramps = []
    for span, pixel_count, canvas_length in zip(placement.destination_box.slices, size, canvas_size, strict=True):
        length = span.stop - span.start
        centers = (np.arange(pixel_count, dtype=np.float32) + 0.5) * length / pixel_count
        distances = centers + overlap * (span.start == 0), length - centers + overlap * (span.stop == canvas_length)
        ramps.append(apply_linear_ramp(np.minimum(*distances), overlap / 4, overlap))
    return np.minimum.outer(*ramps)
