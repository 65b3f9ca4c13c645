"""Place Subject and Restore Subject on cutouts and whole images, and Measure Expansion."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from easel.harness.calls import call_node
from easel.harness.images import scale_and_crop_to_latent_grid
from easel.nodes.scene import MeasureExpansion, PlaceSubject, RestoreSubject

RED, BLUE = torch.tensor([0.9, 0.1, 0.1]), torch.tensor([0.1, 0.2, 0.8])


def make_cutout(height=200, width=300, radius=70):
    """Return an RGBA red disk with a soft edge. Its transparent pixels are green."""
    rows, columns = torch.meshgrid(torch.arange(height) - height / 2, torch.arange(width) - width / 3, indexing="ij")
    alpha = (radius - torch.hypot(rows, columns)).clamp(0, 1)[..., None]
    return torch.cat([torch.where(alpha > 0, RED, torch.tensor([0.0, 1.0, 0.0])), alpha], -1)[None]


def fill_masked(canvas, mask, color=BLUE):
    return torch.where(mask[..., None] > 0, color, canvas)


@given(
    st.tuples(st.integers(130, 400), st.integers(130, 400)),
    st.tuples(st.integers(64, 120), st.integers(64, 120)),
    st.floats(0.3, 0.9),
    st.floats(0, 1),
    st.floats(0, 1),
)
def test_downscaled_subject_is_restored_bit_identically_at_its_position(size, canvas_size, scale, x, y):
    subject = torch.rand(1, *size, 3, generator=torch.Generator().manual_seed(0))
    image = torch.nn.functional.pad(torch.cat([subject, torch.ones(1, *size, 1)], -1), (0, 0, 3, 1, 2, 5))
    canvas, mask, placement = call_node(
        PlaceSubject, image=image, height=canvas_size[0], width=canvas_size[1], scale=scale, x=x, y=y
    )
    result, subject_alpha = call_node(RestoreSubject, image=canvas, placement=placement)
    assert canvas.shape[1] % 16 == canvas.shape[2] % 16 == 0
    assert torch.equal(result[subject_alpha == 1], subject.flatten(0, 2))
    upscale = torch.tensor(subject_alpha.shape[1:]) / torch.tensor(canvas_size)
    centers = [(region[0].nonzero() + 0.5).mean(0) for region in (subject_alpha == 1, mask == 0)]
    assert torch.allclose(centers[0] / upscale, centers[1], atol=1)
    assert call_node(RestoreSubject, image=canvas, placement=placement, full_size=False)[0].shape[1:3] == canvas_size


def test_alpha_channel_and_both_mask_inputs_give_the_same_canvas():
    image = make_cutout()
    rgb, alpha = image[..., :3], image[..., 3]
    expected = call_node(PlaceSubject, image=image)
    for inputs in ({"mask": 1 - alpha}, {"subject_mask": alpha[0]}, {"image": image, "mask": 1 - alpha[:, None]}):
        assert torch.allclose(call_node(PlaceSubject, **{"image": rgb} | inputs)[0], expected[0], atol=1e-6)
    assert expected[0][..., 1].max() <= 0.5, "the color of transparent pixels leaks into the canvas"


@pytest.mark.parametrize("full_size", [True, False])
def test_halo_is_removed_and_the_shadow_reaches_the_subject(full_size):
    canvas, mask, placement = call_node(PlaceSubject, image=make_cutout(), width=128, height=128, scale=0.4)
    dilated = [torch.nn.functional.max_pool2d(1 - mask, kernel_size, 1, kernel_size // 2) for kernel_size in (3, 21)]
    scene = fill_masked(fill_masked(fill_masked(canvas, mask), dilated[1], BLUE / 2), dilated[0], RED)
    result, subject_alpha = call_node(RestoreSubject, image=scene, placement=placement, full_size=full_size)
    boundary = torch.nn.functional.max_pool2d(subject_alpha, 5, 1, 2) > 0
    assert torch.allclose(result[boundary], torch.lerp(BLUE / 2, RED, subject_alpha[boundary][:, None]), atol=0.01)


def test_extension_repaints_the_border_and_removes_the_color_shift():
    image = torch.nn.functional.pad(torch.full((1, 94, 190, 3), 0.4), (0, 0, 1, 1, 1, 1), value=1.0)
    canvas, mask, placement = call_node(
        PlaceSubject, image=image, mask=torch.zeros(1, 64, 64), width=192, height=192, scale=1
    )
    assert mask[0, :52].all()
    assert mask[0, 140:].all()
    assert not mask[0, 56:136].any()
    result, _ = call_node(RestoreSubject, image=fill_masked(canvas, mask, 0.4) - 0.03, placement=placement)
    assert torch.equal(result[0, 56:136], image[0, 8:88])
    assert (result[0, :, 1:-1] - 0.4).abs().max() < 1e-3


def test_upscaled_rgba_variations_each_get_the_subject():
    canvas, mask, placement = call_node(PlaceSubject, image=make_cutout(radius=20), width=96, height=64)
    upscaled = fill_masked(canvas, mask).repeat_interleave(2, 1).repeat_interleave(2, 2).repeat(3, 1, 1, 1)
    result, subject_alpha = call_node(
        RestoreSubject, image=torch.cat([upscaled, upscaled[..., :1]], -1), placement=placement
    )
    assert result.shape == (3, 128, 192, 3)
    assert torch.allclose(result[subject_alpha > 0.9999], RED, atol=1e-3)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"image": torch.rand(1, 64, 64, 3), "scale": 1.0}, "fills the canvas.*Lower `scale`"),
        (
            {"image": torch.rand(1, 64, 64, 3), "mask": torch.ones(64, 64)},
            "`mask` is 1 where the image is transparent",
        ),
        ({"image": torch.rand(1, 96, 96, 3), "subject_mask": torch.zeros(96, 96)}, "`subject_mask` is empty"),
        ({"image": torch.rand(1, 64, 64, 3), "subject_mask": torch.rand(32, 64)}, "64x32 but `image` is 64x64"),
        ({"image": torch.full((1, 64, 64, 4), 0.5)}, "opaque and large enough"),
        ({"image": torch.zeros(1, 1, 1, 3).expand(1, 4000, 4000, 3), "scale": 0.1}, "limit of 256 megapixels"),
    ],
)
def test_invalid_input_raises(inputs, message):
    with pytest.raises(ValueError, match=message):
        canvas, _, placement = call_node(PlaceSubject, **inputs)
        call_node(RestoreSubject, image=canvas, placement=placement)


def test_placeholder_mask_is_ignored():
    image, placeholders = torch.rand(1, 96, 128, 3), dict.fromkeys(("mask", "subject_mask"), torch.zeros(1, 64, 64))
    assert torch.equal(call_node(PlaceSubject, image=image, **placeholders)[1], call_node(PlaceSubject, image=image)[1])


def test_expansion_counts_gained_pixels_only():
    subject_mask, result_masks = torch.zeros(1, 10, 10), torch.zeros(2, 20, 20)
    subject_mask[:, :4, :5] = 1
    result_masks[0, 4:12, :10] = 1
    with pytest.raises(ValueError, match="Mask 2 of `result_mask` misses the subject.*Adjust the segmenter"):
        call_node(MeasureExpansion, subject_mask=subject_mask, result_mask=result_masks)
    result_masks[1, :4, :10] = 1
    fraction, growth = call_node(MeasureExpansion, subject_mask=subject_mask, result_mask=result_masks)
    assert fraction == pytest.approx(0.05)
    assert growth.sum((1, 2)).tolist() == [40, 0]


def test_image_that_spans_the_canvas_is_not_resampled():
    image = torch.rand(1, 1512, 2016, 3)
    canvas, _, placement = call_node(PlaceSubject, image=image, width=768, height=512, scale=1, x=0)
    assert torch.equal(call_node(RestoreSubject, image=canvas, placement=placement)[0][:, :, :1980], image[:, :, :1980])


def test_scene_is_visible_through_a_translucent_shadow():
    image = make_cutout(radius=20)
    image[..., :3], image[..., 3] = 0, image[..., 3].clamp(min=0.1)
    _, mask, placement = call_node(PlaceSubject, image=image, width=300, height=200, scale=1)
    scene = torch.rand(*mask.shape, 3)
    result, _ = call_node(RestoreSubject, image=scene, placement=placement)
    assert torch.allclose(result[:, :, 130:], 0.9 * scene[:, :200, 130:300], atol=1e-5)


@pytest.mark.parametrize("edge_width", [2, 12])
def test_old_background_leaves_no_fringe_on_a_soft_edge(edge_width):
    rows, columns = torch.meshgrid([torch.arange(300) - 150.0] * 2, indexing="ij")
    matte = ((100 - torch.hypot(rows, columns)) / edge_width).clamp(0, 1)[None]
    image = (1 - 0.9 * matte)[..., None].expand(-1, -1, -1, 3)
    canvas, mask, placement = call_node(PlaceSubject, image=image, subject_mask=matte, width=128, height=128)
    result, _ = call_node(RestoreSubject, image=fill_masked(canvas, mask, 0.1), placement=placement)
    assert (result - 0.1).abs().max() < 0.03  # 0.22 without foreground estimation


def test_translucent_black_shadow_of_a_white_subject_stays_black():
    image = torch.zeros(1, 200, 200, 4)
    image[:, 50:150, 50:150, 3], image[:, 60:120, 60:120] = 0.3, 1
    canvas, mask, placement = call_node(PlaceSubject, image=image, width=128, height=128)
    result, subject_alpha = call_node(RestoreSubject, image=fill_masked(canvas, mask, 1.0), placement=placement)
    assert (result[(subject_alpha - 0.3).abs() < 1e-4] - 0.7).abs().max() < 1e-3


@pytest.mark.parametrize("variant", ["faint outlier", "solid outlier", "90% alpha", "0 to 255", "black is 1"])
def test_imperfect_matte_is_placed_as_a_clean_one(variant):
    rgb, alpha = make_cutout()[..., :3], make_cutout()[..., 3]
    outlier = torch.zeros_like(alpha)
    outlier[0, 0, -1] = 1
    inputs = {
        "faint outlier": {"mask": 1 - alpha - 20 / 255 * outlier},
        "solid outlier": {"subject_mask": alpha + outlier},
        "90% alpha": {"mask": 1 - 0.9 * alpha},
        "0 to 255": {"subject_mask": 255 * alpha},
        "black is 1": {"subject_mask": (1 + 254 * alpha) / 255},
    }
    canvas, mask, _ = call_node(PlaceSubject, image=rgb, **inputs[variant])
    expected = call_node(PlaceSubject, image=rgb, subject_mask=alpha)
    assert torch.allclose(canvas, expected[0], atol=1e-3)
    assert torch.equal(mask, expected[1])


@pytest.mark.parametrize("input_name", ["mask", "subject_mask"])
def test_empty_mask_in_a_batch_raises_with_its_index(input_name):
    masks = make_cutout()[..., 3] * torch.tensor([1.0, 0, 1])[:, None, None]
    with pytest.raises(ValueError, match=f"Mask 2 of `{input_name}` is empty"):
        call_node(PlaceSubject, image=torch.rand(3, 200, 300, 3), **{input_name: masks})


@pytest.mark.parametrize(("factor", "downscale_factor"), [(1.2, 1), (1.7, 1), (1.2, 8), (1.7, 8)])
def test_scaled_and_vae_cropped_scene_stays_aligned_with_the_subject(factor, downscale_factor):
    sinusoid = 0.5 + 0.4 * (torch.arange(320)[:, None] / 6 + torch.arange(480) / 4).sin()
    scene = sinusoid[None, ..., None].expand(-1, -1, -1, 3)
    *_, placement = call_node(PlaceSubject, image=scene[:, 80:240, 120:360], width=480, height=320, scale=0.5)
    result, _ = call_node(
        RestoreSubject, image=scale_and_crop_to_latent_grid(scene, factor, downscale_factor), placement=placement
    )
    expected = scale_and_crop_to_latent_grid(scene, factor, 1)
    assert result.shape == expected.shape
    assert (result - expected)[:, 8:-8, 8:-8].abs().mean() < 0.015
