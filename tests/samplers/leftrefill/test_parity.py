"""Numerical parity with the authors' LeftRefill sampling, implemented in diffusers."""

import pytest

from easel.harness.parity import ParityCase, compute_relative_error


@pytest.fixture(scope="module")
def parity():
    return ParityCase(panel_size=64)


def test_defaults_match_diffusers_reference(parity):
    assert compute_relative_error(parity.easel_latent, parity.sample_with_diffusers()[0]) < 1e-3


def test_perturbed_reference_breaks_parity(parity):
    easel_latent = parity.sample_with_easel(steps=5)
    perturbations = {}, {"eta": 0.9}, {"pad": 49407}, {"mask_corner": 4}
    baseline_error, *perturbed_errors = (
        compute_relative_error(easel_latent, parity.sample_with_diffusers(steps=5, **perturbation)[0])
        for perturbation in perturbations
    )
    assert baseline_error < 1e-3
    assert min(perturbed_errors) > 1e-3
