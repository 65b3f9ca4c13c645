"""Filling one region from references: matching, alignment, triangulation, fusion and rendering."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...core.geometry import Box
from ...core.masked_image import MaskedArray, MaskedImage
from ...core.masks import InpaintRegion
from ...core.resize import splat_mask
from ...core.threads import map_in_threads
from ...core.types import Array, BoolMask
from ...core.warp import sample_bilinear
from ...registration.context_window import ContextWindow, extract_context_window
from ...registration.features import FeatureMatcher
from ...registration.homography_search import search_homographies
from .alignment import AlignedReference, align_reference
from .duplicates import is_duplicate
from .fusion import fuse_references
from .rendering import get_box_to_window_matrix, map_box_to_window, render_fill
from .report import BETTER_FIT_EXISTS, DUPLICATE, NO_MATCH, NOT_SHOWN, POOR_FIT, FillStatistics
from .triangulation import triangulate_references

MIN_REPORTED_FRACTION = 0.005  # of a region, for a reference to be reported as a source
MIN_AGREEMENT = 0.02  # below it, the matches are false or lie far from the region


class ReferenceFill(NamedTuple):
    """The maps cover the region's box."""

    pixels: MaskedArray  # invalid where no reference is used
    low_confidence_mask: BoolMask
    statistics: FillStatistics


def create_empty_fill(region: InpaintRegion, reasons: Mapping[str, float | str]) -> ReferenceFill:
    pixels = MaskedArray(np.zeros((*region.box.size, 3), np.float32), np.zeros(region.box.size, bool))
    return ReferenceFill(
        pixels, region.repaint_mask, FillStatistics(int(np.count_nonzero(region.weight)), 0, 1, reasons)
    )


def align_references(
    target: MaskedImage, box: Box, window: ContextWindow, references: Sequence[MaskedImage], matcher: FeatureMatcher
) -> list[AlignedReference]:
    """Return a layer for each of up to two planes of each reference that match around `box`."""

    def find_planes(reference: MaskedImage) -> list[tuple[MaskedImage, Array]]:
        homographies = search_homographies(target, box, reference, matcher.match_images(target, reference))
        homographies = homographies or search_homographies(
            target, box, reference, matcher.match_at_higher_resolution(target, box, reference)
        )
        return [(reference, homography) for homography in homographies]

    map_in_threads(matcher.get_features, [target, *references], 0.2)
    planes = [plane for group in map_in_threads(find_planes, references, 0.25) for plane in group]
    primary_layers: dict[MaskedImage, AlignedReference] = {}  # each reference's best plane
    other_layers = []
    for layer in map_in_threads(lambda plane: align_reference(window, *plane), planes, 0.3):
        if layer.agreement > MIN_AGREEMENT and primary_layers.setdefault(layer.reference, layer) is not layer:
            other_layers.append(layer)
    ranked = sorted(primary_layers.values(), key=lambda layer: -(layer.flow_confidence * window.boundary_weight).sum())
    return [*triangulate_references(ranked), *other_layers] if ranked else []


def measure_contribution(
    reference: MaskedImage, layers: Sequence[AlignedReference], weights: Array, hole_mask: BoolMask
) -> float | str:
    """Return the fraction of the window's `hole_mask` that `reference` fills, or the reason that it fills none."""
    if not (indices := [index for index, layer in enumerate(layers) if layer.reference is reference]):
        return NO_MATCH
    area = int(np.count_nonzero(hole_mask)) or 1
    if (fraction := float(weights[indices][:, hole_mask].sum() / area)) >= MIN_REPORTED_FRACTION:
        return fraction
    if layers[indices[0]].warped.valid_mask[hole_mask].sum() < area / 2:
        return NOT_SHOWN
    return BETTER_FIT_EXISTS if weights[:, hole_mask].sum() > area / 2 else POOR_FIT


def fill_from_references(
    target: MaskedImage, region: InpaintRegion, references: Mapping[str, MaskedImage], matcher: FeatureMatcher
) -> ReferenceFill:
    """Return what the named `references` show of `region`. All regions are invalid in `target`."""
    contributions: dict[str, float | str] = {
        name: DUPLICATE if is_duplicate(target.pixels, reference.pixels, region.box) else NO_MATCH
        for name, reference in references.items()
    }
    usable = {name: reference for name, reference in references.items() if contributions[name] != DUPLICATE}
    if not usable:
        return create_empty_fill(region, contributions)
    window = extract_context_window(target, region.box)
    if not (layers := align_references(target, region.box, window, list(usable.values()), matcher)):
        return create_empty_fill(region, contributions)
    weights, confident_mask = fuse_references(window, layers)
    pixels = render_fill(target, region.box, window, layers, weights)

    points, repaint_mask = map_box_to_window(region.box, window), region.repaint_mask
    low_confidence_mask = repaint_mask & ~(pixels.valid_mask & (sample_bilinear(confident_mask, points) >= 0.5))
    hole_mask = splat_mask(repaint_mask, get_box_to_window_matrix(region.box, window), window.size)
    contributions |= {name: measure_contribution(image, layers, weights, hole_mask) for name, image in usable.items()}
    hole_area = int(np.count_nonzero(repaint_mask)) or 1
    statistics = FillStatistics(
        area=int(np.count_nonzero(region.weight)),
        confident_fraction=1 - np.count_nonzero(low_confidence_mask) / hole_area,
        synthesized_fraction=np.count_nonzero(repaint_mask & ~pixels.valid_mask) / hole_area,
        contributions=contributions,
    )
    return ReferenceFill(pixels, low_confidence_mask, statistics)
