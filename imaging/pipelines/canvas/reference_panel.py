"""A canvas's left panel: a reference warped onto the target where the two match, and otherwise scaled to fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...core.compositing import NEUTRAL_GRAY
from ...core.geometry import Box, Size
from ...core.masked_image import MaskedArray, MaskedImage, warp_masked_image
from ...core.placement import Placement, add_context_margin, compute_placement, pad_to_panel
from ...core.transforms import get_crop_to_image_matrix, get_resize_matrix
from ...core.types import Array, BoolMask
from ...photometric.references import Reference
from ...registration.features import FeatureMatcher
from ...registration.homography_search import search_homographies
from .patch_similarity import has_matching_patches

MIN_VISIBLE_FRACTION = 0.25  # of the region's box
PROBE_SIZE = Size(16, 16)


@dataclass(frozen=True, eq=False)
class ReferencePanel:
    reference: Reference
    target: MaskedImage  # with all of its regions invalid
    region_box: Box
    placement: Placement  # of the target
    zoom: bool
    matcher: FeatureMatcher

    @cached_property
    def homography(self) -> Array | None:
        """From target pixels to reference pixels, or None unless the reference shows the region. Computed lazily."""
        image, probe = self.reference.masked_image, get_crop_to_image_matrix(self.region_box, PROBE_SIZE)
        matches = self.matcher.match_images(self.target, image)
        for homography in search_homographies(self.target, self.region_box, image, matches):
            if warp_masked_image(image, homography @ probe, PROBE_SIZE).valid_mask.mean() > MIN_VISIBLE_FRACTION:
                return homography
        return None

    @property
    def is_warped(self) -> bool:
        """Two images that both fit their panels are shown whole, as in LeftRefill's own method."""
        scales = (size.compute_fit_scale(self.placement.panel_size) for size in (self.target.size, self.reference.size))
        return self.zoom and min(scales) < 1 and self.reference.region is None and self.homography is not None

    @property
    def reference_placement(self) -> Placement:
        """The placement of the reference's region of interest, or of all of it, when it is not warped."""
        box, size = self.reference.region or Box.from_size(self.reference.size), self.reference.size
        return compute_placement(box, add_context_margin(box, size), size, self.placement.panel_size)

    @cached_property
    def panel(self) -> Array:
        if self.is_warped:
            return self.pad_warped(self.warped, NEUTRAL_GRAY).clip(0, 1)
        placement = self.reference_placement
        return pad_to_panel(self.reference.crop_over_gray(placement), placement, NEUTRAL_GRAY)

    @cached_property
    def warped(self) -> MaskedArray:
        return self.warp_to_target(self.reference.masked_image)

    def warp_to_target(self, image: MaskedImage) -> MaskedArray:
        """Warp `image`, the reference or a hint for it at any resolution, onto the target's crop in the panel."""
        assert self.homography is not None
        size = self.placement.destination_box.size
        to_image = get_resize_matrix(self.reference.size, image.size) @ self.homography
        return warp_masked_image(image, to_image @ get_crop_to_image_matrix(self.placement.source_box, size), size)

    def pad_warped(self, warped: MaskedArray, value: float) -> Array:
        """Return `warped` as a whole panel, with `value` in its invalid pixels and its padding."""
        return pad_to_panel(np.where(warped.valid_mask[..., None], warped.rgb, value), self.placement, value)


def select_related_views(views: Sequence[ReferencePanel], target_panel: Array, mask: BoolMask) -> tuple[bool, ...]:
    """Flag the `views` that share patches or a homography with the target, or all of them if none does.

    A reference that was cut out or painted on is always used, whatever surrounds the region.
    """
    is_related = [
        len(views) == 1 or has_matching_patches(view.panel, target_panel, mask) or view.homography is not None
        for view in views
    ]
    return tuple(
        flag or not any(is_related) or bool(view.reference.region) for flag, view in zip(is_related, views, strict=True)
    )
