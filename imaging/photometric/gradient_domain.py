"""Gradient-domain compositing of several layers (Agarwala et al., 2004), as a smooth color offset for each pixel."""

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from ..core.arrays import compute_squared_norm
from ..core.graph_cut import list_grid_edges
from ..core.types import Array, BoolMask

HALF_WEIGHT_MISMATCH = 0.05  # a larger step at a seam is a misplaced edge, which would bleed into its surroundings
SCREENING_WEIGHT = 1e-4  # of a zero offset; it keeps the system regular for a part that has no fixed neighbor


def solve_seam_offsets(layers: Array, labels: Array, mask: BoolMask) -> Array:
    """Return [H, W, 3] offsets that remove the steps between the [L, H, W, 3] `layers` that `labels` chooses in `mask`.

    Layer 0 is fixed, so its offsets are 0. The other layers must extend one pixel past their labels.
    """
    first, second = list_grid_edges(mask)
    colors, node_labels = layers[:, mask], labels[mask]
    first_labels, second_labels = node_labels[first], node_labels[second]
    at_first, at_second = (colors[second_labels, end] - colors[first_labels, end] for end in (first, second))
    # Layer 0 is unknown past its own pixels, so a step to it is measured on its side alone.
    first_weight = np.where(first_labels == 0, 1, np.where(second_labels == 0, 0, 0.5))[:, None]
    steps = first_weight * at_first + (1 - first_weight) * at_second
    weights = 1 / (1 + compute_squared_norm(steps) / HALF_WEIGHT_MISMATCH**2)
    edges, is_free = np.arange(len(first)), node_labels > 0
    signs = np.repeat([1.0, -1.0], len(first))
    incidence = sparse.csc_array((signs, (np.tile(edges, 2), np.r_[first, second])), (len(first), len(is_free)))
    incidence = incidence[:, is_free]
    weighted = incidence.T.multiply(weights)
    system = weighted @ incidence + SCREENING_WEIGHT * sparse.eye_array(incidence.shape[1])
    offsets = np.zeros(layers.shape[1:], np.float32)
    offsets[mask & (labels > 0)] = linalg.splu(system.tocsc(), "MMD_AT_PLUS_A").solve(weighted @ steps)
    return offsets
