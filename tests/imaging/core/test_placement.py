"""Choosing a panel's size and crop, and resampling the crop into the panel."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from easel.imaging.core.geometry import Box, Size, scale_size
from easel.imaging.core.placement import (
    Placement,
    add_context_margin,
    choose_panel_size,
    compute_placement,
    sample_crop,
)


@st.composite
def draw_box_and_image_size(draw, max_length=12_000):
    size = Size(draw(st.integers(1, max_length)), draw(st.integers(1, max_length)))
    top, left = draw(st.integers(0, size.height - 1)), draw(st.integers(0, size.width - 1))
    return Box(top, left, draw(st.integers(top + 1, size.height)), draw(st.integers(left + 1, size.width))), size


def assert_contains(outer, inner):
    assert outer.top <= inner.top < inner.bottom <= outer.bottom
    assert outer.left <= inner.left < inner.right <= outer.right


def place_box(box, image_size, resolution):
    context_box = add_context_margin(box, image_size)
    return compute_placement(box, context_box, image_size, choose_panel_size([context_box], image_size, resolution))


def make_coordinate_image(size):
    """Return [H, W, 2] pixel centers, normalized to [0, 1]."""
    return np.dstack(np.meshgrid(*((np.arange(n, dtype=np.float32) + 0.5) / n for n in size), indexing="ij"))


@pytest.mark.parametrize("resolution", [64, 256, 512, 768])
@given(draw_box_and_image_size())
def test_panel_contains_the_box_at_its_aspect_ratio(resolution, case):
    box, image_size = case
    placement = place_box(box, image_size, resolution)
    panel_size, source_size = placement.panel_size, placement.source_box.size

    assert panel_size.height % 64 == 0
    assert panel_size.width % 64 == 0
    assert 0.4 < panel_size.height * panel_size.width / resolution**2 < 2
    assert_contains(Box.from_size(image_size), placement.source_box)
    assert_contains(placement.source_box, box)
    assert_contains(Box.from_size(panel_size), placement.destination_box)
    assert placement.destination_box.size.has_same_aspect_ratio(source_size, tolerance=2)
    if image_size.compute_fit_scale(panel_size) <= 1:
        assert placement.destination_box.size.height <= source_size.height
        assert placement.destination_box.size.width <= source_size.width


def test_small_box_in_large_image_is_placed_at_native_resolution():
    placement = place_box(Box(1000, 3000, 1060, 3100), Size(4000, 6000), 512)
    assert placement.source_box == Box(774, 2794, 1286, 3306)
    assert placement.destination_box == Box(0, 0, 512, 512)


@pytest.mark.parametrize(
    ("box", "expected_size"), [(Box(1800, 1000, 2200, 4000), (384, 704)), (Box(500, 2800, 3500, 3200), (704, 384))]
)
def test_panel_size_follows_the_crop_aspect_ratio(box, expected_size):
    assert place_box(box, Size(4000, 6000), 512).panel_size == expected_size


@given(st.integers(0, 40), st.integers(0, 70), st.sampled_from([0.25, 0.7, 1.5, 3]))
def test_sample_crop_samples_the_same_positions_at_any_resolution(top, left, scale):
    image_size, panel_size = Size(120, 180), Size(48, 64)
    placement = Placement(image_size, Box(top, left, top + 72, left + 96), Box.from_size(panel_size), panel_size)
    expected, result = (
        sample_crop(make_coordinate_image(size), placement) for size in (image_size, scale_size(image_size, scale))
    )
    assert result.dtype == np.float32
    assert (np.abs(result - expected)[3:-3, 3:-3] * image_size).max() < 0.2  # in image pixels
