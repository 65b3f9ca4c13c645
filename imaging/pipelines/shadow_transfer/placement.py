"""Place on Photo: compositing a cutout over a background, and cropping its surroundings for a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import ndimage

from ...core.arrays import multiply_channels
from ...core.batches import copy_images, get_batch_item
from ...core.compositing import alpha_blend
from ...core.conversion import to_array, to_rgb_array
from ...core.dynamic_range import find_peak
from ...core.geometry import Box, Size
from ...core.placement import (
    Placement,
    choose_panel_size,
    compute_destination_box,
    compute_placement,
    pad_to_panel,
    sample_crop,
)
from ...core.progress import track_progress
from ...core.resize import resize_antialiased, resize_premultiplied
from ...core.types import Array
from ...core.validation import CHECK_SOURCE_HINT, validate_batch_size, validate_finite, validate_images
from ...core.warp import upsample_box
from ...photometric.references import MIN_OPAQUE_ALPHA, Reference, extract_cutout

# Fractions of the radius within which the illumination may change.
UPWARD_RADIUS_FRACTION = 1 / 3  # around the upper half, since shadows and reflections start at the subject's base
CONTEXT_RADIUS_FRACTION = 0.2  # an unmasked border, which gives the model context and reveals its color cast


@dataclass(frozen=True, eq=False)
class PlacedCutout:
    """[H, W, 3] `rgb` and [H, W] `alpha`, which cover `box` of the background."""

    box: Box
    rgb: Array
    alpha: Array

    def compute_context_box(self, relative_radius: float, image_size: Size) -> Box:
        """Return the box of all that the subject may shadow or be reflected in, with a border of context."""
        box, length = self.box, max(self.box.size)
        lower_half = Box((box.top + box.bottom) // 2, box.left, box.bottom, box.right)
        below = lower_half.expand(round(relative_radius * (1 + CONTEXT_RADIUS_FRACTION) * length), image_size)
        above = box.expand(
            round(relative_radius * (UPWARD_RADIUS_FRACTION + CONTEXT_RADIUS_FRACTION) * length), image_size
        )
        return Box.from_union([above, below])


@dataclass(frozen=True, eq=False)
class ProductPlacement:
    """A subject on a full-resolution `background`, and the panel that a model sees of it."""

    background: Array
    subject: PlacedCutout
    placement: Placement
    relative_radius: float  # within which the illumination may change, in units of the subject's longer side

    def resize_to_panel(self, crop: Array) -> Array:
        """Resize `crop`, which covers `placement.source_box`, into the panel, clipped to [0, 1]."""
        return pad_to_panel(resize_antialiased(crop, self.placement.destination_box.size).clip(0, 1), self.placement)

    def upsample_from_panel(self, panel: Array, box: Box) -> Array:
        """Resample `panel` over `box` of the background, at full resolution."""
        source_box, crop = self.placement.source_box, panel[self.placement.destination_box.slices]
        return upsample_box(np.ascontiguousarray(crop), source_box.size, box.relative_to(source_box))

    @cached_property
    def background_panel(self) -> Array:
        """The RGB panel without the subject."""
        return to_rgb_array(pad_to_panel(sample_crop(self.background[..., :3], self.placement), self.placement))

    @cached_property
    def canvas(self) -> Array:
        """The RGB panel with the subject."""
        crop = self.background[self.placement.source_box.slices][..., :3].copy()
        window = crop[self.subject.box.relative_to(self.placement.source_box).slices]
        alpha_blend(window, self.subject.rgb, self.subject.alpha, out=window)
        return to_rgb_array(self.resize_to_panel(crop))

    @cached_property
    def canvas_alpha(self) -> Array:
        """The subject's [H, W] alpha in the panel."""
        crop = np.zeros(self.placement.source_box.size, np.float32)
        crop[self.subject.box.relative_to(self.placement.source_box).slices] = self.subject.alpha
        return self.resize_to_panel(crop)

    @property
    def subject_length(self) -> float:
        """The subject's longer side, in panel pixels."""
        return (
            max(self.subject.box.size) * max(self.placement.destination_box.size) / max(self.placement.source_box.size)
        )

    @cached_property
    def normalized_distance(self) -> Array:
        """The [H, W] Euclidean distance from the subject in the panel, scaled to be 1 at `relative_radius`."""
        subject_mask = self.canvas_alpha > 0.5
        rows = np.flatnonzero(subject_mask.any(1))
        lower_half = subject_mask & (np.arange(len(subject_mask)) >= (rows[0] + rows[-1]) // 2)[:, None]
        to_subject, to_lower_half = (ndimage.distance_transform_edt(~mask) for mask in (subject_mask, lower_half))
        distance = np.minimum(to_subject / UPWARD_RADIUS_FRACTION, to_lower_half).astype(np.float32)
        return distance / (self.relative_radius * self.subject_length)

    @property
    def mask(self) -> Array:
        """The [H, W] inpaint mask of the panel."""
        return ((self.normalized_distance < 1) & (self.canvas_alpha < MIN_OPAQUE_ALPHA)).astype(np.float32)


def place_cutout(image_size: Size, subject: Reference, scale: float, x: float, y: float) -> PlacedCutout:
    """Position `subject` by `x` and `y`, from 0 to 1. At `scale` 1 it just fits `image_size`, and 0 keeps its size."""
    rgb, alpha, crop = extract_cutout(subject)
    if alpha is None and not subject.alpha_maps:
        raise ValueError(
            "`image` is not cut out. Connect Load Image's MASK to `mask`, or a segmenter's mask to `subject_mask`."
        )
    fit_scale = crop.size.compute_fit_scale(image_size)
    if not scale and fit_scale < 1:
        raise ValueError(f"The subject is {crop.size}, which does not fit a `background` of {image_size}. Set `scale`.")
    box = compute_destination_box(crop.size, image_size, scale * fit_scale or 1, x, y)
    # A subject that fills its image, such as a book, has an alpha map that is opaque throughout.
    alpha = np.ones(crop.size, np.float32) if alpha is None else alpha
    validate_finite(rgb, "image", CHECK_SOURCE_HINT)
    if box.size == crop.size:
        return PlacedCutout(box, rgb, alpha)
    premultiplied, alpha = resize_premultiplied(rgb, alpha, box.size, "bicubic")
    resized = multiply_channels(premultiplied, 1 / np.maximum(alpha, 1e-4))
    return PlacedCutout(box, resized.clip(0, find_peak(rgb), out=resized), alpha.clip(0, 1))


def validate_product(product: ProductPlacement) -> ProductPlacement:
    """Return `product` if its panel is finite, and has both an opaque subject and an area to inpaint."""
    validate_finite(product.background_panel, "background", CHECK_SOURCE_HINT)
    if product.canvas_alpha.max() < MIN_OPAQUE_ALPHA:
        raise ValueError(
            f"The subject is {product.subject.box.size}, and no part of it is both opaque and large enough to keep. "
            "Raise `scale`, or check its mask."
        )
    if not product.mask.any():
        raise ValueError(
            f"The subject is {product.subject.box.size} and hides all of `background`, so there is nothing to paint. "
            "Lower `scale`."
        )
    return product


def place_products(
    backgrounds: torch.Tensor, subjects: Sequence[Reference], panel_size: int, reach: float, **position: float
) -> tuple[torch.Tensor, torch.Tensor, tuple[ProductPlacement, ...]]:
    """Return the [B, H, W, 3] canvases, their [B, H, W] inpaint masks, and their placements.

    `backgrounds` and `subjects` broadcast. `reach` is the `relative_radius`, and `position` goes to `place_cutout`.
    """
    images, size = to_array(validate_images(backgrounds, "background")), Size.from_image(backgrounds)
    if len(subjects) > 1:
        validate_batch_size("background", len(images), "image", len(subjects))
    cutouts = [place_cutout(size, subject, **position) for subject in track_progress(subjects, 0.5)]
    crops = [cutout.compute_context_box(reach, size) for cutout in cutouts]
    panel, products = choose_panel_size(crops, size, panel_size), []
    for index in track_progress(range(max(len(images), len(cutouts))), 0.5):
        cutout, crop = cutouts[index % len(cutouts)], crops[index % len(cutouts)]
        placement = compute_placement(crop, crop, size, panel)
        products.append(validate_product(ProductPlacement(get_batch_item(images, index), cutout, placement, reach)))
    canvases = copy_images([product.canvas for product in products], len(products))
    masks = copy_images([product.mask for product in products], len(products))
    return torch.from_numpy(canvases), torch.from_numpy(masks), tuple(products)
