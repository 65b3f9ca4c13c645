"""Grouping a mask's components into crops. Distant ones get a crop each, so that none has to be downscaled."""

from dataclasses import astuple

import numpy as np

from ...core.geometry import Size
from ...core.mask_components import split_connected_regions
from ...core.masks import InpaintRegion
from ...core.placement import CONTEXT_MARGIN_FRACTION
from ...core.types import Array

MAX_EXTRA_DOWNSCALE = 1.25  # two components share a crop if that downscales the larger by at most this factor


def compute_downscale_factors(boxes: Array, panel_size: int) -> Array:
    """Return the factor by which a panel downscales each [..., (top, left, bottom, right)] box with its context."""
    lengths = boxes[..., 2:] - boxes[..., :2]
    return np.maximum((lengths.max(-1) + 2 * CONTEXT_MARGIN_FRACTION * np.sqrt(lengths.prod(-1))) / panel_size, 1)


def cluster_regions(region: InpaintRegion, image_size: Size, panel_size: int, max_count: int) -> list[InpaintRegion]:
    """Cluster the components of `region` agglomeratively, while a merge is cheap or there are over `max_count`."""
    if min(max(image_size), 2 * max(region.box.size)) / panel_size <= MAX_EXTRA_DOWNSCALE:
        return [region]
    clusters = [[component] for component in split_connected_regions(region, image_size)]
    boxes = np.array([astuple(component.box) for (component,) in clusters])
    # Of each cluster's largest component. Measured against the whole cluster, each merge would make the next cheaper.
    factors = compute_downscale_factors(boxes, panel_size)
    while len(clusters) > 1:
        starts, ends = boxes[:, :2], boxes[:, 2:]
        union_starts, union_ends = np.minimum(starts[:, None], starts), np.maximum(ends[:, None], ends)
        unions = np.dstack([union_starts, union_ends])
        pair_factors = np.maximum.outer(factors, factors)
        costs = compute_downscale_factors(unions, panel_size) / pair_factors
        np.fill_diagonal(costs, np.inf)
        i, j = sorted(divmod(int(costs.argmin()), len(clusters)))
        if costs[i, j] > MAX_EXTRA_DOWNSCALE and len(clusters) <= max_count:
            break
        clusters[i] += clusters.pop(j)
        boxes[i], factors[i] = unions[i, j], pair_factors[i, j]
        boxes, factors = np.delete(boxes, j, 0), np.delete(factors, j)
    return [InpaintRegion.merge_regions(cluster) for cluster in clusters]
