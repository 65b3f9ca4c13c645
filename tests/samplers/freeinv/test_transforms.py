"""FreeInv's latent transforms."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import max_pool2d

from easel.imaging.core.geometry import Size
from easel.samplers.freeinv.transforms import TRANSFORMS, Transform, draw_branches

transforms = st.builds(
    lambda name, size, seed: draw_branches(name, 1, size, random.Random(seed))[0].transform,
    st.sampled_from(TRANSFORMS),
    st.builds(Size, st.integers(1, 21), st.integers(1, 21)),
    st.integers(0, 999),
)


@given(transforms, st.sampled_from([(2, 3), (1, 2, 3)]))
def test_transform_is_an_invertible_permutation_of_the_last_two_axes(transform, leading_shape):
    values = torch.randn(*leading_shape, *transform.size)
    transformed = transform.apply(values)
    assert torch.equal(transform.apply_inverse(transformed), values)
    assert torch.equal(transformed.flatten(-2).sort().values, values.flatten(-2).sort().values)


@given(transforms)
def test_transform_commutes_with_downsampling_to_latent_resolution(transform):
    hint = torch.randn(1, 1, 8 * transform.size.height, 8 * transform.size.width)
    assert torch.equal(max_pool2d(transform.apply(hint), 8), transform.apply(max_pool2d(hint, 8)))


def test_shuffle_permutes_only_complete_patches():
    values = torch.arange(9 * 14).view(9, 14)
    shuffled = Transform(Size(9, 14), shuffle_seed=1).apply(values)
    assert not torch.equal(shuffled, values)
    assert torch.equal(shuffled[8:], values[8:])
    assert torch.equal(shuffled[:, 12:], values[:, 12:])
    assert torch.equal(shuffled[4:8, 8:12] - shuffled[4, 8], values[:4, :4])


@pytest.mark.parametrize(
    ("transform_name", "expected_count"), [("none", 1), ("rotate", 4), ("flip", 3), ("shuffle", 8), ("jitter", 8)]
)
def test_branches_are_distinct(transform_name, expected_count):
    branches = draw_branches(transform_name, 8, Size(16, 16), random.Random(0))
    assert len(branches) == len(set(branches)) == expected_count
