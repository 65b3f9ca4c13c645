"""Choosing one of several aligned layers per pixel, so that the seams between them lie where they agree."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from .arrays import compute_squared_norm
from .progress import check_cancellation
from .types import Array, BoolMask

FORBIDDEN_COST = 1000.0  # a data cost that no seam outweighs
CAPACITY_PER_COST = 2000  # SciPy's maximum flow takes integers


def list_grid_edges(mask: BoolMask) -> tuple[Array, Array]:
    """Return the two ends of each 4-connected edge inside `mask`, as indices into its true pixels in raster order."""
    indices = np.cumsum(mask).reshape(mask.shape) - 1
    horizontal, vertical = mask[:, :-1] & mask[:, 1:], mask[:-1] & mask[1:]
    first = np.concatenate([indices[:, :-1][horizontal], indices[:-1][vertical]])
    second = np.concatenate([indices[:, 1:][horizontal], indices[1:][vertical]])
    return first, second


def solve_minimum_cut(gains: Array, first: Array, second: Array, forward: Array, backward: Array) -> BoolMask:
    """Return the set of nodes that maximizes the sum of its `gains` less the costs of the edges that it cuts.

    An edge costs `forward` if only its `first` node is in the set, and `backward` if only its `second` is.
    """
    count = len(gains)
    nodes, source, sink = np.arange(count), count, count + 1
    rows = np.concatenate([first, second, np.where(gains > 0, source, nodes)])
    columns = np.concatenate([second, first, np.where(gains > 0, nodes, sink)])
    capacities = np.concatenate([forward, backward, np.abs(gains)]) * CAPACITY_PER_COST
    graph = sparse.csr_array(
        (np.rint(capacities).astype(np.int32), (rows.astype(np.int32), columns.astype(np.int32))), (count + 2,) * 2
    )
    residual = graph - csgraph.maximum_flow(graph, source, sink).flow
    is_reachable = np.zeros(count + 2, bool)
    is_reachable[csgraph.breadth_first_order(residual, source, return_predecessors=False)] = True
    return is_reachable[:count]


def choose_layers(features: Array, data_costs: Array, mask: BoolMask) -> Array:
    """Return [H, W] layer indices for `mask`, by one sweep of alpha expansion (Boykov et al., 2001); 0 outside it.

    The energy is the chosen [L, H, W] `data_costs`, plus, on both sides of each seam, the distance between the two
    layers' [L, H, W, C] `features` (Kwatra et al., 2003).
    """
    first, second = list_grid_edges(mask)
    costs, values = data_costs[:, mask], features[:, mask]
    nodes = np.arange(costs.shape[1])
    # The start has the fewest seams: each pixel takes the first layer that is allowed there.
    labels = (costs < FORBIDDEN_COST).argmax(0)
    for label in range(1, len(costs)):
        check_cancellation()
        current = values[labels, nodes]
        distance = np.sqrt(compute_squared_norm(current - values[label]))
        seams = np.flatnonzero(labels[first] != labels[second])
        # The cost of each edge if neither end switches to `label`, if only the first does, and if only the second does.
        neither, only_first = np.zeros(len(first)), distance[first] + distance[second]
        only_second = only_first.copy()
        for near, far, edge_costs in ((first, second, only_first), (second, first, only_second)):
            ends, other_ends = near[seams], far[seams]
            extension = values[labels[other_ends], ends]
            neither[seams] += np.sqrt(compute_squared_norm(current[ends] - extension))
            edge_costs[seams] = np.sqrt(compute_squared_norm(values[label, ends] - extension)) + distance[other_ends]
        first_gain = np.clip(neither / 2, neither - only_first, only_second)
        forward, backward = only_first - neither + first_gain, only_second - first_gain
        gains = costs[labels, nodes] - costs[label] + np.bincount(first, first_gain, len(nodes))
        gains += np.bincount(second, neither - first_gain, len(nodes))
        if (gains > 0).any():
            labels[solve_minimum_cut(gains, first, second, forward, backward)] = label
    label_map = np.zeros(mask.shape, np.intp)
    label_map[mask] = labels
    return label_map
