"""Seam offsets, on layers that differ from one image by known constants."""

import numpy as np
import pytest

from easel.imaging.photometric.gradient_domain import solve_seam_offsets


@pytest.mark.parametrize("seed", range(10))
def test_offsets_cancel_each_layers_constant_difference_from_the_fixed_layer(seed):
    rng = np.random.default_rng(seed)
    shifts = rng.uniform(-0.05, 0.05, (4, 3)) * (np.arange(4) > 0)[:, None]
    layers = rng.random((10, 12, 3)) + shifts[:, None, None]
    labels = np.pad(rng.integers(4, size=(8, 10)), 1)
    offsets = solve_seam_offsets(layers, labels, np.ones(labels.shape, bool))
    np.testing.assert_allclose(offsets, -shifts[labels], atol=1e-3)
