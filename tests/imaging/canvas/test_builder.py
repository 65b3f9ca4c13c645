"""Stitch Canvas and Stitch Hint: input validation, panel placement and batch order."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from easel.harness.calls import call_node
from easel.nodes.fill.canvas import StitchCanvas, StitchHint

PLACEHOLDER = torch.zeros(1, 64, 64)


def make_box_mask(height=96, width=128, count=1):
    mask = torch.zeros(count, height, width)
    mask[:, height // 3 : height // 2, width // 4 : width // 2] = 1
    return mask


def stitch_canvas(**inputs):
    defaults = {"target": torch.rand(1, 96, 128, 3), "mask": make_box_mask(), "reference": torch.rand(1, 96, 128, 3)}
    return call_node(StitchCanvas, **{**defaults, "panel_size": 128, **inputs})[:3]


def measure_bright_extent(image):
    rows, columns = (image[..., 0] > 0.75).nonzero().T
    return int(rows.max() - rows.min() + 1), int(columns.max() - columns.min() + 1)


def split_halves(canvas):
    return canvas[0].chunk(2, 1)


def test_empty_mask_raises_with_a_hint():
    with pytest.raises(ValueError, match=r"`mask` is empty. Paint.*channel"):
        stitch_canvas(mask=PLACEHOLDER)


@pytest.mark.parametrize("input_name", ["reference_region", "cutout_mask", "subject_mask"])
def test_optional_placeholder_mask_is_ignored(input_name):
    images = {"target": torch.rand(1, 96, 128, 3), "reference": torch.rand(1, 96, 128, 3)}
    assert torch.equal(stitch_canvas(**images, **{input_name: PLACEHOLDER})[0], stitch_canvas(**images)[0])


@pytest.mark.parametrize(
    "mask",
    [
        make_box_mask()[0],
        make_box_mask()[None],
        make_box_mask(48, 64),
        make_box_mask(192, 256),
        0.02 * make_box_mask(),
        make_box_mask().bool(),
        make_box_mask().clamp(min=1 / 255),
        make_box_mask().clamp(min=16 / 255),
        make_box_mask().maximum(torch.randint(3, (96, 128)) / 255),
        (255 * make_box_mask()).byte(),
    ],
    ids=[
        "HW",
        "B1HW",
        "half size",
        "double size",
        "faint",
        "bool",
        "black is 1",
        "video black",
        "noisy black",
        "0 to 255",
    ],
)
def test_equivalent_mask_formats_give_the_same_canvas_mask(mask):
    assert torch.equal(stitch_canvas(mask=mask)[1], stitch_canvas()[1])


def test_mask_of_another_aspect_ratio_raises_with_both_sizes():
    with pytest.raises(ValueError, match="`mask` is 96x96 but `target` is 128x96"):
        stitch_canvas(mask=make_box_mask(96, 96))


@pytest.mark.parametrize(("image_count", "mask_count"), [(1, 2), (2, 1), (2, 2)])
def test_image_and_mask_batches_broadcast(image_count, mask_count):
    canvas, mask, _ = stitch_canvas(target=torch.rand(image_count, 96, 128, 3), mask=make_box_mask(count=mask_count))
    assert len(canvas) == len(mask) == 2


def test_mismatched_batch_sizes_raise_with_both_counts():
    with pytest.raises(ValueError, match="2 images but `mask` has 3. Give one, or one for each"):
        stitch_canvas(target=torch.rand(2, 96, 128, 3), mask=make_box_mask(count=3))


def test_image_above_the_size_limit_raises():
    with pytest.raises(ValueError, match="20000x13000, past the limit of 256 megapixels"):
        stitch_canvas(target=torch.zeros(1, 1, 1, 3).expand(1, 13_000, 20_000, 3))


def test_image_with_nan_raises():
    with pytest.raises(ValueError, match="NaN"):
        stitch_canvas(reference=torch.full((1, 96, 128, 3), torch.nan))


def test_portrait_and_landscape_keep_their_aspect_ratios():
    target, reference = torch.zeros(1, 64, 96, 3), torch.zeros(1, 96, 64, 3)
    target[:, 8:56, 24:72], reference[:, 24:72, 8:56] = 1, 1
    canvas, mask, _ = stitch_canvas(
        target=target, mask=make_box_mask(64, 96), reference=reference, panel_size=256, zoom=False
    )
    for height, width in map(measure_bright_extent, split_halves(canvas)):
        assert abs(height - width) <= 1
        assert height > 90
    assert split_halves(mask)[0].sum() == 0


@pytest.mark.parametrize("input_name", ["alpha", "cutout_mask", "subject_mask"])
def test_subject_is_cut_out_and_cropped_from_any_alpha_input(input_name):
    reference, subject = torch.zeros(1, 800, 1200, 3), torch.zeros(1, 800, 1200)
    reference[:, 100:160, 900:960], subject[:, 100:160, 900:960] = 1, 1
    inputs = {
        "alpha": {"reference": torch.cat([reference, subject[..., None]], -1)},
        "cutout_mask": {"reference": reference, "cutout_mask": 1 - subject},
        "subject_mask": {"reference": reference, "subject_mask": subject},
    }
    left, _ = split_halves(stitch_canvas(**inputs[input_name])[0])
    assert measure_bright_extent(left) == (60, 60)
    assert left.unique().tolist() == [0.5, 1]


def test_fully_transparent_reference_raises_with_a_hint():
    with pytest.raises(ValueError, match="try the other socket"):
        stitch_canvas(cutout_mask=torch.ones(1, 96, 128))


def test_reference_region_crops_without_cutting_out():
    reference, region = torch.zeros(1, 800, 1200, 3), torch.zeros(1, 800, 1200)
    reference[:, 600:640, 100:140], region[:, 610:630, 110:130] = 1, 1
    left, _ = split_halves(stitch_canvas(reference=reference, reference_region=region)[0])
    assert measure_bright_extent(left) == (40, 40)
    assert left.unique().tolist() == [0, 1]


def test_batch_order_is_target_major_for_references_of_different_sizes():
    def make_flat_image(level, *shape):
        return torch.full((*shape, 3), level)

    target = torch.cat([make_flat_image(0.1, 1, 96, 128), make_flat_image(0.2, 1, 96, 128)])
    batch = torch.cat([make_flat_image(0.6, 1, 50, 50), make_flat_image(0.7, 1, 50, 50)])
    canvas, _, _ = stitch_canvas(target=target, reference=batch, reference_5=make_flat_image(0.8, 1, 300, 200))
    center_values = canvas[:, 64, [canvas.shape[2] // 4, 3 * canvas.shape[2] // 4], 0]
    expected = [[reference, target] for target in (0.1, 0.2) for reference in (0.6, 0.7, 0.8)]
    assert torch.allclose(center_values, torch.tensor(expected), atol=1e-5)


def test_ninth_reference_raises():
    with pytest.raises(ValueError, match="9 references, past the limit of 8"):
        stitch_canvas(reference=torch.rand(8, 32, 32, 3), reference_2=torch.rand(1, 32, 32, 3))


@given(st.integers(20, 700), st.integers(20, 700), st.booleans())
def test_masked_pixels_affect_nothing_outside_the_canvas_mask(height, width, zoom):
    target, mask = torch.rand(1, height, width, 3), make_box_mask(height, width)
    inputs = {"mask": mask, "reference": torch.rand(1, 64, 64, 3), "grow": 0, "zoom": zoom}
    inputs["reference_region"] = torch.ones(64, 64)  # matching is slow, and has a test of its own
    first, canvas_mask, _ = stitch_canvas(target=target, **inputs)
    second, _, _ = stitch_canvas(target=torch.where(mask[..., None] > 0, 1 - target, target), **inputs)
    assert torch.equal(first[canvas_mask == 0], second[canvas_mask == 0])
    assert not torch.equal(first, second)


def test_only_the_crop_around_the_mask_is_read():
    target, mask = torch.full((1, 2000, 3000, 3), torch.nan), torch.zeros(1, 2000, 3000)
    target[:, 700:1300, 1200:1800], mask[:, 950:1050, 1450:1550] = 0.3, 1
    canvas, _, _ = stitch_canvas(target=target, mask=mask, panel_size=512, reference_region=make_box_mask())
    assert (split_halves(canvas)[1] == 0.3).all()


def compute_centroid(image):
    weights = image[..., 0]
    return torch.stack([(weights.sum(1 - a) * torch.arange(weights.shape[a])).sum() for a in (0, 1)]) / weights.sum()


@pytest.mark.parametrize("zoom", [True, False])
@pytest.mark.parametrize("stride", [1, 4])
def test_hint_is_aligned_with_the_target(zoom, stride):
    target, mask = torch.zeros(1, 800, 800, 3), torch.zeros(1, 800, 800)
    target[:, 240:256, 560:576], mask[:, 201:298, 531:620] = 1, 1
    canvas, _, layout = stitch_canvas(target=target, mask=mask, zoom=zoom, panel_size=256)
    hint = call_node(StitchHint, hint=target[:, ::stride, ::stride], layout=layout)
    assert hint.shape == canvas.shape
    assert (split_halves(hint)[0] == 0).all()
    assert torch.allclose(compute_centroid(split_halves(hint)[1]), compute_centroid(split_halves(canvas)[1]), atol=0.1)


def test_reference_hint_is_placed_as_its_reference():
    target, reference = torch.rand(1, 96, 128, 3), torch.rand(1, 300, 200, 3)
    canvas, _, layout = stitch_canvas(target=target, reference=reference)
    hint = call_node(StitchHint, hint=target, layout=layout, reference_hint=reference)
    window = layout.targets[0].views[0].reference_placement.destination_box.slices
    assert torch.equal(hint[0][window], canvas[0][window])


def test_hint_rounded_by_a_preprocessor_is_accepted_and_a_canvas_raises():
    canvas, _, layout = stitch_canvas(target=torch.rand(1, 500, 741, 3), mask=make_box_mask(500, 741))
    assert call_node(StitchHint, hint=torch.rand(1, 512, 768, 3), layout=layout).shape == canvas.shape
    with pytest.raises(ValueError, match="the target is 741x500, a different shape"):
        call_node(StitchHint, hint=canvas, layout=layout)


@pytest.mark.parametrize("stride", [1, 2])
def test_inpainting_hint_keeps_negative_values(stride):
    hint = (-make_box_mask())[..., None].expand(-1, -1, -1, 3)[:, ::stride, ::stride]
    assert call_node(StitchHint, hint=hint, layout=stitch_canvas()[2]).min() == -1


def test_single_reference_hint_applies_to_the_first_reference_only():
    hint, layout = torch.ones(1, 96, 128, 3), stitch_canvas(reference_2=torch.rand(1, 128, 96, 3))[2]
    first, second = call_node(StitchHint, hint=hint, layout=layout, reference_hint=hint).chunk(2, 2)[0]
    assert first.any()
    assert not second.any()
    with pytest.raises(ValueError, match="has 3 images but `layout` has 2 references"):
        call_node(StitchHint, hint=hint, layout=layout, reference_hint=torch.cat([hint] * 3))


def test_soft_matte_gives_the_same_placement_as_a_binary_one():
    subject, reference = make_box_mask(960, 1280), torch.rand(1, 960, 1280, 3)
    binary, soft = (
        stitch_canvas(reference=reference, subject_mask=mask)[2] for mask in (subject, subject.clamp(min=0.01))
    )
    assert soft.targets[0].views[0].reference_placement == binary.targets[0].views[0].reference_placement


def test_color_of_transparent_pixels_leaves_no_outline():
    subject = make_box_mask(960, 1280)
    canvas, *_ = stitch_canvas(reference=0.5 * subject[..., None].expand(-1, -1, -1, 3), cutout_mask=1 - subject)
    assert (split_halves(canvas)[0] - 0.5).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("hint_size", "target_size"), [((500, 741), (128, 128)), ((1024, 1200), (96, 96)), ((64, 80), (900, 900))]
)
def test_hint_of_another_aspect_ratio_raises_at_any_scale(hint_size, target_size):
    layout = stitch_canvas(target=torch.rand(1, *target_size, 3), mask=make_box_mask(*target_size))[2]
    with pytest.raises(ValueError, match="a different shape"):
        call_node(StitchHint, hint=torch.rand(1, *hint_size, 3), layout=layout)


def test_mask_with_nan_raises():
    with pytest.raises(ValueError, match="`mask` holds NaN"):
        stitch_canvas(mask=make_box_mask() / make_box_mask())
