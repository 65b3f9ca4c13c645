import numpy as np
import pytest
import skimage.data
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from easel.harness.metrics import compute_psnr
from easel.harness.synthetic_edits import make_ellipse_mask, recolor_region, simulate_editor_output
from easel.imaging.core.geometry import Size
from easel.imaging.core.resize import resize_tensor
from easel.imaging.registration.aligned_pair import undo_drift

IMAGE = resize_tensor(torch.from_numpy(skimage.data.chelsea()) / 255, Size(150, 225)).clamp(0, 1)


def compute_interior_psnr(actual, expected):
    """Leave out the border, which a zoomed result does not cover."""
    return compute_psnr(torch.from_numpy(actual)[None, 12:-12, 12:-12], expected[None, 12:-12, 12:-12])


@settings(max_examples=20)
@given(st.integers(150, 300), st.floats(0.96, 1.05), st.floats(-0.02, 0.02), st.floats(-1.5, 1.5))
def test_resize_zoom_shift_and_color_cast_are_undone_and_the_edit_is_preserved(height, zoom, shift, color_cast):
    edit_mask = make_ellipse_mask(Size.from_image(IMAGE), radius=0.25)
    expected = recolor_region(IMAGE, edit_mask)
    result = simulate_editor_output(expected, Size(height, height * 3 // 2 // 8 * 8), zoom, shift, color_cast)
    assert compute_interior_psnr(undo_drift(result.numpy(), IMAGE.numpy(), edit_mask.float().numpy()), expected) > 37


def test_ignored_pixels_do_not_bias_the_color_correction_of_a_flat_image():
    original = np.full((96, 96, 3), 0.5, np.float32)
    edit_mask = make_ellipse_mask(Size(96, 96), 0.5, 0.5, 0.45).float().numpy()
    expected = original + 0.02 * edit_mask[..., None]
    np.testing.assert_allclose(undo_drift(expected - 0.03, original, edit_mask), expected, atol=1e-3)


def test_a_larger_result_can_keep_its_resolution():
    size = Size(300, 450)
    expected = resize_tensor(IMAGE, size).clamp(0, 1)
    result = simulate_editor_output(expected, size)
    assert compute_interior_psnr(undo_drift(result.numpy(), IMAGE.numpy(), size=size), expected) > 40


@pytest.mark.parametrize("distance", [25, 90])
def test_a_large_translation_of_an_object_on_a_plain_background_is_preserved(distance):
    original = np.full((200, 300, 3), 0.9, np.float32)
    original[60:130, 60:130] = IMAGE[40:110, 60:130].numpy()
    result = np.roll(original, distance, 1)
    assert np.abs(undo_drift(result, original) - result).mean() < 0.005
