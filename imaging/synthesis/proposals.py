"""Candidate sources for a hole: matches for its whole boundary, and for sectors of it."""

import numpy as np

from ..core.arrays import compute_squared_norm
from ..core.geometry import get_size
from ..core.morphology import dilate_mask
from ..core.progress import track_progress
from ..core.transforms import create_pixel_grid
from ..core.types import Array
from .refinement import refine_transforms
from .search_window import SEARCH_RADIUS, SearchWindow
from .template_matching import SOURCE_VARIANTS, TemplateMatcher

# Wide sectors find a repeated structure anywhere in the window, and narrow ones the continuation of an edge nearby.
WIDE_SECTOR_SIGMA = 0.35  # hole sides
NARROW_SECTOR_SIGMA = 0.15
NARROW_SEARCH_RADIUS = 1.0
MAX_WIDE_SECTOR_COUNT = 5
MAX_NARROW_SECTOR_COUNT = 12
MAX_WHOLE_MATCH_COUNT = 16
SECTOR_MATCH_COUNT = 5


def list_sector_weights(window: SearchWindow, count: int, sigma: float) -> list[Array]:
    """Return `count` Gaussians of `sigma` hole sides, spread along the hole's boundary by farthest-point sampling."""
    is_boundary = dilate_mask(window.hole_mask, 1) & window.known_mask
    grid = create_pixel_grid(get_size(is_boundary))
    points = grid[is_boundary]
    distances, weights = np.full(len(points), np.inf), []
    for _ in range(min(count, len(points))):
        squared_distance = compute_squared_norm(grid - points[distances.argmax()])
        weights.append(np.exp(-np.minimum(squared_distance / (2 * (sigma * window.hole_side) ** 2), 14)))
        distances = np.minimum(distances, squared_distance[is_boundary])
    return weights


def propose_transforms(window: SearchWindow, effort: float) -> Array:
    """Return [N, 3, 3] affine transforms from the context box to sources in `window`.

    `effort`, from 0 to 1, scales the number of queries and of mirrored or rescaled variants that are searched.
    """
    variants = SOURCE_VARIANTS[: max(round(effort * len(SOURCE_VARIANTS)), 1)]
    matcher = TemplateMatcher(window, variants, SEARCH_RADIUS)
    queries = [
        (matcher, np.ones_like(window.context_weight), max(round(effort * MAX_WHOLE_MATCH_COUNT), SECTOR_MATCH_COUNT))
    ]
    wide_sectors = list_sector_weights(window, int(effort * MAX_WIDE_SECTOR_COUNT), WIDE_SECTOR_SIGMA)
    queries += [(matcher, sector, SECTOR_MATCH_COUNT) for sector in wide_sectors]
    if narrow_sectors := list_sector_weights(window, int(effort * MAX_NARROW_SECTOR_COUNT), NARROW_SECTOR_SIGMA):
        matcher = TemplateMatcher(window, variants, NARROW_SEARCH_RADIUS)
        queries += [(matcher, sector, SECTOR_MATCH_COUNT) for sector in narrow_sectors]
    transforms = []
    for matcher, sector, count in track_progress(queries, 0.4):
        weight = sector * window.context_weight
        matches = matcher.find_matches(weight, sector * window.hole_mask, count)
        transforms.append(refine_transforms(window, matches, weight))
    return np.concatenate(transforms)
