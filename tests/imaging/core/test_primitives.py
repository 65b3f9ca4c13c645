"""Properties of the core's filters, morphology, blending, resizing, interpolation and tone curve."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from easel.imaging.core import resize
from easel.imaging.core.compositing import alpha_blend
from easel.imaging.core.dynamic_range import ToneCurve
from easel.imaging.core.filters import apply_normalized_convolution, gaussian_blur, tent_blur
from easel.imaging.core.geometry import Size
from easel.imaging.core.morphology import dilate_mask, erode_mask, select_components_by_seed
from easel.imaging.core.push_pull import push_pull_fill, push_pull_fill_batch

RNGS = st.integers(0, 2**16).map(np.random.default_rng)
SIZES = st.builds(Size, st.integers(1, 40), st.integers(1, 40))
CHANNEL_SHAPES = st.sampled_from([(), (3,)])
BLURS = st.sampled_from([gaussian_blur, tent_blur])


@given(RNGS, CHANNEL_SHAPES, BLURS)
def test_normalized_convolution_of_a_constant_ignores_invalid_pixels(rng, channel_shape, blur):
    image, valid_mask = 100 * rng.random((24, 32, *channel_shape), np.float32), rng.random((24, 32)) < 0.5
    image[valid_mask] = 0.7
    result = apply_normalized_convolution(image, valid_mask, 3, blur=blur)
    assert result.dtype == np.float32
    assert np.allclose(result, 0.7, atol=1e-4)


@given(RNGS, CHANNEL_SHAPES, BLURS)
def test_normalized_convolution_with_uniform_weight_equals_the_blur(rng, channel_shape, blur):
    image, weight = rng.random((24, 32, *channel_shape), np.float32), np.full((24, 32), 0.3)
    assert np.allclose(apply_normalized_convolution(image, weight, 2, blur=blur), blur(image, 2), atol=1e-5)


@given(RNGS, SIZES, st.integers(0, 5), st.booleans())
def test_erosion_is_the_dual_of_dilation(rng, size, radius, square):
    mask = rng.random(size) < 0.97
    eroded = erode_mask(mask, radius, square=square)
    assert eroded.dtype == bool
    assert np.array_equal(eroded, ~dilate_mask(~mask, radius, square=square))


@given(RNGS, SIZES, st.integers(0, 5))
def test_square_dilation_equals_a_maximum_filter(rng, size, radius):
    mask = rng.random(size) < 0.03
    assert np.array_equal(dilate_mask(mask, radius, square=True), ndimage.maximum_filter(mask, 2 * radius + 1))


@given(RNGS, SIZES, st.sampled_from([4, 8]))
def test_selection_by_seed_equals_binary_propagation(rng, size, connectivity):
    mask, seeds = rng.random(size) < 0.45, rng.random(size) < 0.03
    expected = ndimage.binary_propagation(seeds & mask, ndimage.generate_binary_structure(2, connectivity // 4), mask)
    assert np.array_equal(select_components_by_seed(mask, seeds, connectivity), expected)


@given(RNGS, SIZES, st.booleans())
def test_alpha_blend_is_exact_at_0_and_1(rng, size, in_place):
    background, foreground = 10 * rng.standard_normal((2, *size, 3), np.float32)
    alpha, destination = rng.choice(np.float32([0, 0.3, 1]), size), background.copy()
    result = alpha_blend(destination, foreground, alpha, out=destination if in_place else None)
    assert np.array_equal(result[alpha == 0], background[alpha == 0])
    assert np.array_equal(result[alpha == 1], foreground[alpha == 1])
    assert np.allclose(result, background + alpha[..., None] * (foreground - background), atol=1e-4)
    assert np.array_equal(destination, result if in_place else background)


@given(RNGS, SIZES, SIZES, CHANNEL_SHAPES, st.sampled_from(["bicubic", "bilinear"]))
def test_resize_in_strips_equals_resize_in_one_call(rng, source_size, size, channel_shape, mode):
    image = rng.random((*source_size, *channel_shape), np.float32)
    expected = resize.resize_antialiased(image, size, mode)
    with patch.object(resize, "MAX_PIXELS_PER_CALL", 100):
        result = resize.resize_antialiased(image, size, mode)
    assert result.shape == (*size, *channel_shape)
    assert np.allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("channel_count", [1, 5, 16])
@settings(max_examples=5)
@given(RNGS, SIZES, st.sampled_from([1, 2]))
def test_batch_push_pull_fills_each_channel_independently(channel_count, rng, size, weight_count):
    latents = rng.standard_normal((2, channel_count, *size), np.float32)
    weights = (rng.random((weight_count, *size)) < 0.5).astype(np.float32)
    result = push_pull_fill_batch(torch.from_numpy(latents).movedim(1, -1), torch.from_numpy(weights)).movedim(-1, 1)
    expected = [[push_pull_fill(channel, weights[i % weight_count]) for channel in latents[i]] for i in range(2)]
    assert result.shape == latents.shape
    assert np.allclose(result.numpy(), expected, atol=1e-5)


@given(RNGS, SIZES)
def test_push_pull_keeps_valid_pixels_and_ignores_nan_in_invalid_ones(rng, size):
    image, valid_mask = rng.random((*size, 3), np.float32), rng.random(size) < 0.3
    image[~valid_mask] = np.nan
    result = push_pull_fill(image, valid_mask)
    assert np.array_equal(result[valid_mask], image[valid_mask])
    assert np.isfinite(result).all()


@given(st.floats(1.001, 1e4), RNGS)
def test_tone_curve_is_invertible(peak, rng):
    images = peak * rng.random((1, 8, 8, 3), np.float32)
    compressed = (curve := ToneCurve(peak)).compress(images)
    assert compressed.max() <= 1
    assert np.allclose(curve.expand(compressed, np.zeros_like(images)), images, rtol=1e-4, atol=1e-6)


@given(st.floats(1.001, 1e4), RNGS, st.sampled_from([3, 4]))
def test_tone_curve_restores_unchanged_values_exactly(peak, rng, channel_count):
    images = peak * rng.random((2, 7, 9, channel_count), np.float32) - 0.1
    curve = ToneCurve(peak)
    assert np.array_equal(curve.expand(curve.compress(images), images), images)
