"""Crop Right: compositing a model's output into the target at full resolution."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from easel.harness.calls import call_node
from easel.harness.images import scale_and_crop_to_latent_grid
from easel.nodes.fill.canvas import CropRight, StitchCanvas


def make_center_mask(height, width):
    mask = torch.zeros(1, height, width)
    mask[:, 2 * height // 5 : 3 * height // 5 + 1, 2 * width // 5 : 3 * width // 5 + 1] = 1
    return mask


def stitch_canvas(target, mask=None, **options):
    mask = make_center_mask(*target.shape[1:3]) if mask is None else mask
    reference = {"reference": torch.rand(1, 64, 64, 3), "reference_region": torch.ones(64, 64)}
    return call_node(StitchCanvas, target=target, mask=mask, **reference, **options)[:3]


def make_sinusoid_image(height, width):
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return 0.5 + 0.4 * torch.stack([(rows / 5).sin(), (columns / 5).sin(), ((rows + columns) / 7).sin()], -1)[None]


@pytest.mark.parametrize("zoom", [True, False])
@pytest.mark.parametrize("size", [(70, 70), (500, 741), (741, 500), (333, 1001)])
def test_unchanged_canvas_reproduces_the_target(size, zoom):
    target = make_sinusoid_image(*size)
    canvas, _, layout = stitch_canvas(target, zoom=zoom)
    result = call_node(CropRight, canvas=canvas, layout=layout)[0]
    assert canvas.shape[1] % 64 == 0
    assert canvas.shape[2] % 128 == 0
    assert result.shape == target.shape
    assert (result - target).abs().max() < 0.015  # a shift of one pixel would give 0.08


@given(st.integers(1, 400), st.integers(1, 400), st.integers(0, 20), st.integers(0, 20), st.booleans())
def test_pixels_outside_the_blend_band_are_bit_identical(height, width, grow, blend, zoom):
    target, mask = torch.rand(1, height, width, 3), make_center_mask(height, width)
    canvas, _, layout = stitch_canvas(target, mask, grow=grow, blend=blend, zoom=zoom, panel_size=128)
    result = call_node(CropRight, canvas=torch.rand_like(canvas), layout=layout)[0]
    is_outside = torch.from_numpy(ndimage.distance_transform_edt(mask[0] == 0) > grow + blend)
    assert torch.equal(result[0][is_outside], target[0][is_outside])
    assert (result != target).any(-1)[mask > 0].all()


@pytest.mark.parametrize(("target_channels", "result_channels"), [(4, 3), (3, 4), (4, 4)])
def test_target_alpha_is_preserved_and_the_fill_is_opaque(target_channels, result_channels):
    target = torch.rand(1, 80, 90, target_channels)
    canvas, _, layout = stitch_canvas(target, panel_size=64)
    result = call_node(CropRight, canvas=torch.rand(*canvas.shape[:3], result_channels), layout=layout)[0]
    assert result.shape == target.shape
    assert torch.equal(result[..., 3:], target[..., 3:].maximum(make_center_mask(80, 90)[..., None]))


def test_half_precision_dtype_is_preserved():
    target = torch.rand(1, 200, 200, 3).half()
    canvas, _, layout = stitch_canvas(target, panel_size=128)
    result = call_node(CropRight, canvas=canvas.half(), layout=layout)[0]
    assert result.dtype == torch.float16
    assert torch.equal(result[:, :40], target[:, :40])


def test_extra_batch_items_are_variations_of_each_target():
    target = torch.stack([torch.full((128, 128, 3), level) for level in (0.2, 0.8)])
    canvas, mask, layout = stitch_canvas(target, panel_size=128)
    fill_values = torch.linspace(0.3, 0.7, 6)
    model_output = torch.where(
        mask.repeat_interleave(3, 0)[..., None] > 0, fill_values.view(6, 1, 1, 1), canvas.repeat_interleave(3, 0)
    )
    result = call_node(CropRight, canvas=model_output, layout=layout)[0]
    assert torch.allclose(result[:, 64, 64, 0], fill_values)
    assert torch.equal(result[:, 0], target.repeat_interleave(3, 0)[:, 0])
    with pytest.raises(ValueError, match="5 images but `layout` has 2 crops"):
        call_node(CropRight, canvas=model_output[:5], layout=layout)


def test_color_shift_is_measured_outside_the_mask_and_removed():
    flat_image = torch.full((1, 300, 400, 3), 0.6)
    canvas, _, layout = stitch_canvas(flat_image, panel_size=256)
    height, width = canvas.shape[1:3]
    decoded = canvas - 0.03
    decoded[:, :, : width // 2] = 0
    decoded[:, height // 2 - 8 : height // 2 + 8, 3 * width // 4 - 8 : 3 * width // 4 + 8] = 0.07
    result = call_node(CropRight, canvas=decoded, layout=layout)[0]
    is_new_object = result < 0.3
    assert is_new_object.sum() == 16 * 16 * 3
    assert (result[is_new_object] - 0.1).abs().max() < 1e-5
    assert (result - flat_image)[~is_new_object].abs().max() < 1e-5


def test_spatially_varying_color_shift_is_removed():
    flat_image = torch.full((1, 256, 256, 3), 0.6)
    mask = make_center_mask(256, 256).roll(70, 2)
    canvas, _, layout = stitch_canvas(flat_image, mask, panel_size=256)
    result = call_node(CropRight, canvas=canvas + torch.linspace(-0.12, 0.04, 512)[:, None], layout=layout)[0]
    assert (result - flat_image).abs().max() < 0.008  # removing only the mean would leave 0.03


def test_downscaled_thin_line_is_antialiased():
    canvas, _, layout = stitch_canvas(torch.zeros(1, 128, 128, 3), torch.ones(1, 128, 128))
    canvas, rows = canvas.clone(), torch.arange(512)
    canvas[0, rows, 512 + 100 + rows * 3 // 7] = 1
    row_sums = call_node(CropRight, canvas=canvas, layout=layout)[0][0, 4:-4, :, 0].sum(1)
    assert row_sums.min() > 0.24
    assert row_sums.max() < 0.29


@pytest.mark.parametrize("factor", [2, 1.2, 1.7, 0.9])
@pytest.mark.parametrize("downscale_factor", [1, 8, 16])
def test_scaled_and_vae_cropped_canvas_reproduces_the_target(factor, downscale_factor):
    target = make_sinusoid_image(500, 741)
    canvas, _, layout = stitch_canvas(target, panel_size=256)
    result = call_node(
        CropRight, canvas=scale_and_crop_to_latent_grid(canvas, factor, downscale_factor), layout=layout
    )[0]
    assert (result - target).abs().max() < 0.02  # a shift of one pixel would give 0.08


def measure_fill_weight(mask):
    canvas, canvas_mask, layout = stitch_canvas(torch.zeros(*mask.shape, 3), mask)
    return call_node(CropRight, canvas=canvas_mask[..., None].expand_as(canvas), layout=layout)[0][0, ..., 0]


@pytest.mark.parametrize("level_count", [255, 1e6])
def test_fill_weight_follows_a_wide_fade(level_count):
    mask = torch.zeros(1, 400, 512)
    mask[..., 100:400], mask[..., 400:] = (torch.linspace(0.02, 1, 300) * level_count).round() / level_count, 1
    assert (measure_fill_weight(mask) - mask[0]).abs().max() < 0.15


def test_flat_strokes_and_thin_lines_have_full_weight_at_any_opacity():
    mask = torch.zeros(1, 400, 512)
    mask[:, 50:100, 50:400], mask[:, 50:300, 200:260], mask[:, 350, 50:400] = 0.7, 0.91, 0.3
    assert measure_fill_weight(mask)[mask[0] > 0].min() > 0.999


def test_frame_with_an_empty_mask_passes_through():
    frames, masks = torch.rand(3, 80, 90, 4), make_center_mask(80, 90) * torch.tensor([1.0, 0, 1])[:, None, None]
    canvas, _, layout = stitch_canvas(frames, masks, panel_size=64)
    results = call_node(CropRight, canvas=torch.rand_like(canvas), layout=layout)[0]
    assert [torch.equal(*pair) for pair in zip(results, frames, strict=True)] == [False, True, False]


def test_canvas_of_another_size_or_with_nan_raises():
    canvas, _, layout = stitch_canvas(torch.rand(1, 128, 128, 3), panel_size=128)
    with pytest.raises(ValueError, match="`canvas` is 64x128 but `layout` describes a canvas of 256x128"):
        call_node(CropRight, canvas=canvas[:, :, 192:], layout=layout)
    with pytest.raises(ValueError, match="NaN.*--fp32-vae"):
        call_node(CropRight, canvas=canvas * torch.nan, layout=layout)
