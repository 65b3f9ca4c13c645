"""Graph cuts against exhaustive search, on seeded random problems."""

import itertools

import numpy as np
import pytest

from easel.imaging.core.graph_cut import FORBIDDEN_COST, choose_layers, list_grid_edges

EACH_SEED = pytest.mark.parametrize("seed", range(10))


def create_problem(seed, layer_count):
    rng = np.random.default_rng(seed)
    mask = np.ones((3, 3), bool)
    mask[*rng.integers(3, size=2)] = False
    return 0.3 * rng.random((layer_count, 3, 3, 2)), rng.random((layer_count, 3, 3)), mask


def compute_energy(features, costs, mask, labels):
    values, (first, second) = features[:, mask], list_grid_edges(mask)
    seams = [values[labels[first], end] - values[labels[second], end] for end in (first, second)]
    return costs[:, mask][labels, np.arange(len(labels))].sum() + np.linalg.norm(seams, axis=-1).sum()


def find_best_expansion_energy(features, costs, mask, labels, label):
    moves = itertools.product([False, True], repeat=len(labels))
    return min(compute_energy(features, costs, mask, np.where(move, label, labels)) for move in moves)


@EACH_SEED
@pytest.mark.parametrize("layer_count", [2, 4])
def test_the_last_expansion_is_optimal(seed, layer_count):
    """With two layers that is the global minimum."""
    features, costs, mask = create_problem(seed, layer_count)
    before = choose_layers(features[:-1], costs[:-1], mask)[mask]
    energy = compute_energy(features, costs, mask, choose_layers(features, costs, mask)[mask])
    assert energy == pytest.approx(find_best_expansion_energy(features, costs, mask, before, layer_count - 1), abs=0.01)


@EACH_SEED
def test_a_forbidden_layer_is_never_chosen(seed):
    features, costs, mask = create_problem(seed, 4)
    is_forbidden = costs < np.median(costs, 0)
    labels = choose_layers(features, np.where(is_forbidden, FORBIDDEN_COST, costs), mask)
    assert not np.take_along_axis(is_forbidden, labels[None], 0)[0, mask].any()
