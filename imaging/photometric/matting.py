"""A cutout's alpha matte: its subject's bounding box, and the foreground color along a soft edge."""

import numpy as np

from ..core.geometry import Box, Size, get_size
from ..core.masks import find_bounding_box
from ..core.morphology import label_components
from ..core.push_pull import push_pull_fill
from ..core.types import Array

MIN_COMPONENT_AREA, MIN_COMPONENT_MASS_FRACTION = 9, 0.01  # pixels above alpha 0.5; of the largest component's mass
WORKING_RESOLUTION = 1024  # pixels on the longer side, for estimating the colors on both sides of an edge


def normalize_alpha(alpha: Array) -> Array:
    """Rescale `alpha` so that a cutout that was exported at 90% opacity throughout is opaque."""
    peak = float(alpha.max())
    return (alpha / (float(np.median(alpha[alpha >= 0.85 * peak][::7])) if peak > 0.5 else 1)).clip(0, 1)


def find_subject_box(alpha: Array, threshold: float, image_size: Size) -> Box | None:
    """Return the bounding box of `alpha` above `threshold`, at `image_size`, without small faint components."""
    if (outer := find_bounding_box(is_visible := alpha > threshold)) is None:
        return None
    is_subject = is_visible[outer.slices]
    if (labels := label_components(is_subject)).max() > 1:
        values = alpha[outer.slices][is_subject]
        masses, areas = (np.bincount(labels[is_subject], weights) for weights in (values, values > 0.5))
        is_subject = ((areas >= MIN_COMPONENT_AREA) | (masses >= MIN_COMPONENT_MASS_FRACTION * masses.max()))[labels]
    box = find_bounding_box(is_subject)
    return box and box.translate(outer.top, outer.left).rescale(get_size(alpha), image_size)


def estimate_foreground_color(image: Array, alpha: Array) -> Array:
    """Solve the compositing equation I = aF + (1 - a)B for RGB F where [H, W] `alpha` is fractional.

    B is the push-pull interpolation of the transparent pixels of `image`.
    """
    rgb, stride = image[..., :3], 1 + max(alpha.shape) // WORKING_RESOLUTION
    rows, columns = ((alpha > 0) & (alpha < 1)).nonzero()
    pure_masks = alpha[::stride, ::stride] > 0.99, alpha[::stride, ::stride] < 0.01
    if not len(rows) or not all(mask.any() for mask in pure_masks):
        return rgb
    interior, background = (
        push_pull_fill(rgb[::stride, ::stride], mask)[rows // stride, columns // stride] for mask in pure_masks
    )
    observed, edge_alpha, foreground = rgb[rows, columns], alpha[rows, columns, None], rgb.copy()
    # The edge may be clean already, and unmixing amplifies noise. The median of three estimates is right in each case.
    foreground[rows, columns] = np.median(
        [observed, (observed - (1 - edge_alpha) * background) / edge_alpha, interior], 0
    )
    return foreground
