"""LeftRefill's random training masks."""

import random

import pytest
import skimage.data
import torch
from hypothesis import given
from hypothesis import strategies as st

from easel.samplers.leftrefill.random_masks import generate_matching_mask, generate_object_mask, generate_stroke_mask


@pytest.fixture(scope="module")
def stereo_pair():
    """(target, reference, covisibility mask): crops from opposite ends of a stereo pair with ground-truth disparity."""
    left, right, disparity = map(torch.from_numpy, skimage.data.stereo_motorcycle())
    side_length, start_column = 420, 741 - 420
    disparity = disparity[:side_length, start_column:]
    column_in_reference = (
        start_column + torch.arange(side_length) - disparity.where(disparity.isfinite(), disparity.median())
    )
    return (
        left[:side_length, start_column:] / 255,
        right[:side_length, 60 : 60 + side_length] / 255,
        column_in_reference < 60 + side_length,
    )


def test_matching_masks_lie_in_covisible_region(stereo_pair):
    target, reference, is_covisible = stereo_pair
    matching_masks = torch.stack([generate_matching_mask(random.Random(seed), target, reference) for seed in range(6)])
    stroke_masks = torch.stack([generate_stroke_mask(random.Random(seed), len(target)) for seed in range(30)])
    # The polyline's vertices are covisible, so it extends past that region by at most half its width.
    max_stroke_radius = len(target) * 69 / 256 / 2
    assert matching_masks.nonzero()[:, 2].max() <= is_covisible.nonzero()[:, 1].max() + max_stroke_radius
    outside_fractions = (matching_masks * ~is_covisible).sum((1, 2)) / matching_masks.sum((1, 2))
    baseline_fraction = (stroke_masks * ~is_covisible).sum() / stroke_masks.sum()
    assert outside_fractions.max() < baseline_fraction / 2
    assert matching_masks.mean((1, 2)).min() > 0.1
    assert len(matching_masks.unique(dim=0)) == 6


def test_unrelated_or_constant_reference_gives_no_matching_mask(stereo_pair):
    for reference in (torch.from_numpy(skimage.data.astronaut()) / 255, torch.ones(64, 64, 3)):
        assert generate_matching_mask(random.Random(0), stereo_pair[0], reference) is None


@given(st.integers(), st.integers(0, 63), st.integers(0, 63), st.integers(1, 20))
def test_object_mask_covers_object_and_under_half_of_panel(seed, top, left, size):
    subject_mask = torch.zeros(64, 64, dtype=torch.bool)
    subject_mask[top : top + size, left : left + size] = True
    mask = generate_object_mask(random.Random(seed), subject_mask)
    assert mask[subject_mask].all()
    assert subject_mask.sum() < mask.sum() < 0.5 * 64**2


@given(st.integers())
def test_stroke_mask_is_binary_and_nonempty(seed):
    assert generate_stroke_mask(random.Random(seed), 64).unique().tolist() == [0, 1]
