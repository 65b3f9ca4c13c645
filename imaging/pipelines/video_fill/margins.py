"""From masks to regions, with margins only as wide as the object is seen to extend past its mask."""

import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ...core.geometry import Box, Size, merge_overlapping_boxes
from ...core.mask_components import split_connected_regions
from ...core.masks import InpaintRegion, add_blend_band
from ...core.morphology import compute_distance_transform
from ...core.types import Array, BoolMask
from .frame_reader import FrameReader

ADAPTIVE_MARGIN = 8  # pixels; a `grow` up to this is an upper bound, and a larger one is applied in full
RING_COUNT = ADAPTIVE_MARGIN + 4  # the last four give the baseline, which is the background's own contrast
# A ring holds an outline if its contrast exceeds the baseline by these fractions of (the peak, the baseline).
OUTLINE_FRACTIONS, HALO_FRACTIONS, CONTRAST_FLOOR = (0.1, 0.15), (0.05, 2), 0.002
MAX_HALO_WIDTH = 2  # rings; further out, a uniform step is an edge of the background
MARGIN_PER_DEPTH = 0.3  # of a mask's inner distance, added where its outline is inexact
LOOSE_MASK_DEPTH = 5  # pixels of that distance that are taken to be margin already, if there is no outline
MAX_SAMPLE_COUNT = 6  # frames on which a static mask's margin is measured
CONTEXT_MARGIN = 5  # pixels of valid context in each region's box, times `FrameReader.pixel_scale`
MIN_COMPACT_FILL_RATIO = 0.3  # a region that fills this fraction of its box is not split into components


class PackedRegion(NamedTuple):
    """An `InpaintRegion` as compressed bytes, so that a long video's regions take almost no memory."""

    box: Box
    data: bytes

    @classmethod
    def from_region(cls, region: InpaintRegion) -> "PackedRegion":
        levels = np.ceil(region.weight * 254).astype(np.uint8) + (region.weight == 1)
        return cls(region.box, zlib.compress(levels.tobytes() + region.input_mask.tobytes(), 1))

    def unpack_region(self) -> InpaintRegion:
        levels, input_mask = np.frombuffer(zlib.decompress(self.data), np.uint8).reshape(2, *self.box.size)
        return InpaintRegion(self.box, levels / np.float32(255), input_mask > 0)


def pad_region(region: InpaintRegion, box: Box) -> InpaintRegion:
    """Return a copy of `region` over `box`, which contains it."""
    return InpaintRegion.merge_regions([InpaintRegion.create_empty(box), region])


def label_rings(mask: BoolMask) -> Array:
    """Number the one-pixel rings around `mask`, which is ring 0. Ring 1 includes the diagonal neighbors."""
    return np.minimum(compute_distance_transform(mask) + 0.6, RING_COUNT).astype(np.uint8)


def measure_ring_contrasts(crops: Iterable[Array], mask: BoolMask) -> tuple[Array, Array]:
    """Return, from each ring around `mask` to the next, the mean size of the color steps and the size of their mean.

    The first finds any outline. In the second the background's texture cancels, so it finds a faint uniform halo.
    """
    rings, sums, counts = label_rings(mask), np.zeros((4, RING_COUNT)), np.zeros(RING_COUNT)
    neighbor_pairs = (np.s_[1:], np.s_[:-1]), (np.s_[:, 1:], np.s_[:, :-1])
    for rgb in crops:
        for first, second in neighbor_pairs:
            is_radial = rings[first] != rings[second]
            first_rings, second_rings = rings[first][is_radial], rings[second][is_radial]
            steps = (rgb[first] - rgb[second]).reshape(-1, 3).compress(is_radial.ravel(), 0).T
            steps = steps * np.where(first_rings < second_rings, 1, -1)
            inner_rings = np.minimum(first_rings, second_rings)
            sums += [np.bincount(inner_rings, values, RING_COUNT) for values in (np.abs(steps).mean(0), *steps)]
            counts += np.bincount(inner_rings, minlength=RING_COUNT)
    means = sums / np.maximum(counts, 1)
    return means[0], np.abs(means[1:]).mean(0)


def find_outermost_outline(contrasts: Array, min_peak_fraction: float, min_baseline_fraction: float) -> int:
    """Return the last ring whose contrast stands out from the background's, or -1."""
    baseline = contrasts[ADAPTIVE_MARGIN:].mean()
    excess = contrasts[:ADAPTIVE_MARGIN] - baseline
    threshold = max(min_peak_fraction * excess.max(), min_baseline_fraction * baseline) + CONTRAST_FLOOR
    return int(max(np.flatnonzero(excess > threshold), default=-1))


def estimate_margin(crops: Iterable[Array], mask: BoolMask) -> int:
    """Return the pixels, up to `ADAPTIVE_MARGIN`, by which `mask` must be dilated to cover the object in RGB `crops`.

    An outline that ends sharply at the mask's edge is an overlay's, and exact. Any other, or none, belongs to a
    segmenter's or a painted mask, whose local errors grow with the object's size.
    """
    contrasts, halo_contrasts = measure_ring_contrasts(crops, mask)
    halo_contrasts[MAX_HALO_WIDTH + 1 : ADAPTIVE_MARGIN] = 0
    outermost_ring = max(
        find_outermost_outline(contrasts, *OUTLINE_FRACTIONS),
        find_outermost_outline(halo_contrasts, *HALO_FRACTIONS),
    )
    if outermost_ring == 0:
        return 0
    depth = float(compute_distance_transform(~mask).max()) - (LOOSE_MASK_DEPTH if outermost_ring < 0 else 0)
    return int(min(max(outermost_ring, 0) + MARGIN_PER_DEPTH * max(depth, 0), ADAPTIVE_MARGIN))


def add_margins(
    reader: FrameReader, indices: Sequence[int], region: InpaintRegion, grow: int, blend: int
) -> InpaintRegion:
    """Dilate and feather `region`, which the frames at `indices` share, by what it needs of `grow` and `blend`."""
    if grow > ADAPTIVE_MARGIN:
        padded = pad_region(region, region.box.expand(grow + blend, reader.size))
        add_blend_band(padded.weight, grow, blend)
        return padded
    probe = pad_region(region, region.box.expand(RING_COUNT, reader.size))
    samples = indices[:: len(indices) // MAX_SAMPLE_COUNT + 1]
    margin = estimate_margin((reader.read_rgb(index, probe.box) for index in samples), probe.input_mask)
    grow, blend = min(grow, margin), blend * margin // ADAPTIVE_MARGIN if margin > 1 else 0
    padded = pad_region(region, region.box.expand(grow + blend, reader.size))
    if grow:
        padded.weight[label_rings(padded.weight == 1) <= grow] = 1
    if blend:
        add_blend_band(padded.weight, 0, blend)
    return padded


def split_region(region: InpaintRegion, size: Size) -> list[InpaintRegion]:
    return [region] if region.weight.mean() > MIN_COMPACT_FILL_RATIO else split_connected_regions(region, size)


def merge_into_disjoint_regions(reader: FrameReader, parts: Sequence[InpaintRegion]) -> list[PackedRegion]:
    """Pad the boxes of `parts` by `CONTEXT_MARGIN`, and merge those that overlap."""
    boxes = ((part, part.box.expand(CONTEXT_MARGIN * reader.pixel_scale, reader.size)) for part in parts)
    regions = []
    for box, members in merge_overlapping_boxes(boxes).items():
        merged = InpaintRegion.merge_regions([InpaintRegion.create_empty(box), *members])
        np.minimum(merged.weight, 1, out=merged.weight)
        regions.append(PackedRegion.from_region(merged))
    return regions
