"""The entry point of Aligned Fill, for a batch of images."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ...core.batches import copy_images, get_batch_item
from ...core.conversion import to_array
from ...core.dynamic_range import ToneCurve, find_peak
from ...core.geometry import Box, Size
from ...core.mask_components import mask_out_regions, split_connected_regions, split_elongated_region
from ...core.mask_inputs import parse_masks_for_images
from ...core.masked_image import MaskedImage
from ...core.masks import InpaintRegion, build_inpaint_region
from ...core.progress import track_progress
from ...core.types import Array
from ...core.validation import validate_images
from ...photometric.references import Reference
from ...registration.features import FeatureMatcher
from ...synthesis.inpainting import synthesize_region, write_fill
from .region_fill import fill_from_references
from .report import FillStatistics, format_report

SYNTHESIS_BUDGET = 3  # full searches that the small holes of one image share


def find_regions(mask: Array, size: Size, grow: int, blend: int) -> list[InpaintRegion]:
    """Return the connected regions of `mask` in an image of `size`. `grow` and `blend` are in image pixels."""
    if (region := build_inpaint_region(mask, size, grow, blend)) is None:
        return []
    if region.box.size == size and region.repaint_mask.all():
        raise ValueError(
            f"`mask` covers the whole image with `grow`={grow}, so nothing is left to match or to copy from. "
            "Paint only what is to be replaced, or invert the mask."
        )
    return split_connected_regions(region, size)


def fill_image(
    image: Array,
    regions: Sequence[InpaintRegion],
    references: Mapping[str, MaskedImage],
    matcher: FeatureMatcher,
    result: Array,
    low_confidence_mask: Array,
) -> dict[Box, list[FillStatistics]]:
    """Fill `regions` of `image` into its copy `result`, and mark `low_confidence_mask`. Return statistics by region."""
    target, canvas = mask_out_regions(image, regions), mask_out_regions(result, regions)
    sections = [(region.box, part) for region in regions for part in split_elongated_region(region, target.size)]
    statistics: dict[Box, list[FillStatistics]] = {}
    for region_box, section in track_progress(sections):
        fill = fill_from_references(target, section, references, matcher)
        write_fill(canvas, section, fill.pixels)
        synthesize_region(
            canvas, section, section.repaint_mask & ~fill.pixels.valid_mask, SYNTHESIS_BUDGET / len(sections)
        )
        low_confidence_mask[section.box.slices] += fill.low_confidence_mask
        statistics.setdefault(region_box, []).append(fill.statistics)
    return statistics


def fill_images(
    images: torch.Tensor, masks: torch.Tensor, references: Sequence[Sequence[Reference]], grow: int, blend: int
) -> tuple[torch.Tensor, torch.Tensor, str]:
    """Fill `masks` in [B, H, W, C] `images`. Return the images, [B, H, W] low-confidence masks and a report.

    `references` has one list for all images, or one for each. A list may be empty.
    """
    images = validate_images(images, "target")
    originals, mask_batch = to_array(images), to_array(parse_masks_for_images(masks, images, "mask", "target"))
    size, batch_size = Size.from_image(images), max(len(images), len(mask_batch), len(references))
    curve = ToneCurve(max([find_peak(originals), *(reference.peak for group in references for reference in group)]))
    targets, matcher = curve.compress(originals), FeatureMatcher()
    results, low_confidence_masks = copy_images(targets, batch_size), np.zeros((batch_size, *size), np.float32)
    statistics = []
    for index in track_progress(range(batch_size)):
        if index < len(references):  # a shared list is compressed once, so that `matcher` caches its features
            sources = {reference.name: reference.masked_image.compress_range(curve) for reference in references[index]}
        regions = find_regions(get_batch_item(mask_batch, index), size, grow, blend)
        target, result = get_batch_item(targets, index), results[index]
        statistics.append(fill_image(target, regions, sources, matcher, result, low_confidence_masks[index]))
    return (
        torch.from_numpy(curve.expand(results, originals)).to(images.dtype),
        torch.from_numpy(low_confidence_masks),
        format_report(statistics),
    )
