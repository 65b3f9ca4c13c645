import tracemalloc

import comfy.model_management
import comfy.utils
import nodes as stock
import pytest
import skimage.data
import torch
from PIL import Image

from easel.harness.calls import call_node
from easel.harness.images import to_tensor
from easel.harness.metrics import compute_masked_psnr, compute_psnr
from easel.harness.miniature.edits import make_held_out_edit
from easel.harness.synthetic_edits import (
    apply_evening_light,
    compute_iou,
    make_ellipse_mask,
    make_latent_region,
    recolor_region,
    replace_region,
    run_paste_edit,
    select_distant_pixels,
    simulate_editor_output,
)
from easel.imaging.core.filters import gaussian_blur
from easel.imaging.core.geometry import Size
from easel.imaging.core.resize import resize_tensor
from easel.nodes.edit.editing import PasteEdit
from easel.nodes.samples import SAMPLES_DIRECTORY

IMAGE, CAT = (torch.from_numpy(load()) / 255 for load in (skimage.data.coffee, skimage.data.chelsea))
SIZE, RESULT_SIZE, SMALL_SIZE = Size.from_image(IMAGE), Size(200, 296), Size(100, 150)
OBJECT_MASK = make_ellipse_mask(SIZE)
SMALL_IMAGE = resize_tensor(IMAGE, SMALL_SIZE).clamp(0, 1)


def blur_image(image, sigma):
    return torch.from_numpy(gaussian_blur(image.numpy(), sigma))


def apply_painterly_style(image):
    """Return a restyle that preserves the composition and none of the detail."""
    strokes = blur_image(torch.randn(image.shape), 2)
    return (0.9 - 0.8 * blur_image(image, 3).flip(-1) + 0.5 * strokes).clamp(0, 1)


@pytest.mark.parametrize(
    "expected", [recolor_region(IMAGE, OBJECT_MASK), replace_region(IMAGE, OBJECT_MASK, CAT)], ids=["color", "object"]
)
def test_a_drifted_edit_is_pasted_at_full_size_and_other_pixels_are_identical(expected):
    alpha = torch.rand(*SIZE, 1)
    image, mask = run_paste_edit(torch.cat([IMAGE, alpha], -1), simulate_editor_output(expected, RESULT_SIZE))
    assert torch.equal(image[..., 3:], alpha)
    assert not mask[select_distant_pixels(OBJECT_MASK)].any()
    assert torch.equal(image[..., :3][mask == 0], IMAGE[mask == 0])
    # The baseline has no drift, and loses only resolution. 3 dB allows as much error again.
    baseline = resize_tensor(resize_tensor(expected, RESULT_SIZE), SIZE)
    psnr, baseline_psnr = compute_masked_psnr(torch.stack([image[..., :3], baseline]), expected, OBJECT_MASK[None])
    assert psnr > baseline_psnr - 3


@pytest.mark.parametrize("inputs", [{}, {"region": make_latent_region(OBJECT_MASK)}], ids=["alone", "region"])
def test_the_mask_of_a_recolor_follows_its_outline(inputs):
    result = simulate_editor_output(recolor_region(IMAGE, OBJECT_MASK), SIZE, 1, 0)
    assert compute_iou(run_paste_edit(IMAGE, result, **inputs)[1] > 0.5, OBJECT_MASK) > 0.85


def test_scattered_edits_are_all_pasted():
    spots = [make_ellipse_mask(SIZE, x, y, 0.06) for x, y in ((0.1, 0.15), (0.25, 0.4), (0.85, 0.2), (0.8, 0.85))]
    expected = recolor_region(IMAGE, torch.stack(spots).any(0))
    image = run_paste_edit(IMAGE, simulate_editor_output(expected, RESULT_SIZE))[0]
    assert compute_masked_psnr(image[None], expected[None], torch.stack(spots)).min() > 26


def test_a_change_outside_the_region_is_excluded():
    other_mask = make_ellipse_mask(SIZE, 0.15, 0.3)
    mask = run_paste_edit(
        IMAGE,
        simulate_editor_output(recolor_region(IMAGE, OBJECT_MASK | other_mask), RESULT_SIZE),
        region=make_latent_region(OBJECT_MASK),
    )[1]
    assert mask[OBJECT_MASK].mean() > 0.99
    assert not mask[other_mask].any()


@pytest.mark.parametrize(("zoom", "color_cast"), [(1, 0), (1, 1.5), (1.03, -1), (0.97, 1)])
def test_drift_alone_changes_no_pixel(zoom, color_cast):
    image, mask = run_paste_edit(
        IMAGE,
        simulate_editor_output(IMAGE, RESULT_SIZE, zoom, color_cast=color_cast) + 0.01 * torch.randn(*RESULT_SIZE, 3),
    )
    assert torch.equal(image, IMAGE)
    assert not mask.any()


def test_after_the_miniatures_vae_only_a_recolored_object_changes(miniature):
    case = make_held_out_edit(0)
    latent = call_node(stock.VAEEncode, vae=miniature.vae, pixels=torch.stack([view[0] for view in case.views]))
    results, full_region = call_node(stock.VAEDecode, vae=miniature.vae, samples=latent), torch.ones(1, 16, 16)
    images, masks = call_node(PasteEdit, original=case.source_image[None], result=results, region=full_region)
    assert torch.equal(images[0], case.source_image)
    assert compute_iou(masks[1] > 0.5, case.views[1][1] == 1) > 0.85


def test_a_removed_object_leaves_no_ghost():
    expected = torch.cat([IMAGE[:, :300], torch.full((400, 300, 3), 0.8)], 1)
    alpha = blur_image(make_ellipse_mask(SIZE, 0.75).float(), 1.5)[..., None]
    image = run_paste_edit(expected * (1 - 0.8 * alpha), simulate_editor_output(expected, RESULT_SIZE))[0]
    assert (image - expected).abs().max() < 0.012


def test_an_edit_at_the_border_is_extended_beyond_a_zoomed_result():
    edge = make_ellipse_mask(SIZE, 0, 0.5, 0.25)
    expected = recolor_region(IMAGE, edge)
    image = run_paste_edit(IMAGE, simulate_editor_output(expected, RESULT_SIZE, 1.05))[0]
    assert (image - expected)[130:270, :10].abs().mean() < 0.03


def test_a_subject_on_a_new_background_keeps_its_pixels():
    subject_mask = make_ellipse_mask(SIZE, 0.5, 0.5, 0.42)
    image, mask = run_paste_edit(IMAGE, simulate_editor_output(replace_region(IMAGE, ~subject_mask, CAT), RESULT_SIZE))
    assert (image == IMAGE).all(-1)[select_distant_pixels(~subject_mask)].float().mean() > 0.97
    assert mask[~subject_mask].mean() > 0.97


def test_a_cropped_result_is_pasted_at_its_original_position():
    expected = recolor_region(IMAGE, OBJECT_MASK)
    image, mask = run_paste_edit(IMAGE, expected[100:340, 200:500])
    assert not mask[select_distant_pixels(OBJECT_MASK)].any()
    assert compute_psnr(image[None], expected[None]) > 45


@pytest.mark.parametrize("inputs", [{}, {"region": torch.ones(1, 18, 18)}], ids=["alone", "region"])
def test_a_copy_that_was_scaled_and_then_cropped_by_the_vae_is_aligned(inputs):
    original, edit_mask = IMAGE[60:230, 200:370], make_ellipse_mask(Size(170, 170))
    expected = recolor_region(original, edit_mask)
    image, mask = run_paste_edit(original, resize_tensor(expected, Size(145, 145))[:144, :144], **inputs)
    assert compute_iou(mask > 0.5, edit_mask) > 0.85
    assert compute_masked_psnr(image[None], expected[None], edit_mask[None]) > 30


def test_a_relighting_keeps_the_originals_detail():
    expected = apply_evening_light(IMAGE)
    image, mask = run_paste_edit(IMAGE, simulate_editor_output(expected, RESULT_SIZE, color_cast=0))
    baseline = resize_tensor(resize_tensor(expected, RESULT_SIZE), SIZE)
    assert mask.min() == 1
    assert compute_psnr(image[None], expected[None]) > compute_psnr(baseline[None], expected[None]) + 6


def test_grayscale_conversion_of_a_low_saturation_image_is_a_global_edit():
    gray = IMAGE.mean(-1, keepdim=True).expand_as(IMAGE)
    image, mask = run_paste_edit(torch.lerp(gray, IMAGE, 0.25), simulate_editor_output(gray, RESULT_SIZE, color_cast=0))
    assert mask.min() == 1
    assert image.std(-1).mean() < 0.004


def test_a_restyle_in_the_same_colors_is_a_global_edit():
    poster = ((IMAGE * 4).floor().clamp(max=3) + 0.5) / 4
    assert run_paste_edit(IMAGE, simulate_editor_output(poster, RESULT_SIZE, color_cast=0))[1].min() == 1


@pytest.mark.parametrize("restyle", [apply_painterly_style, lambda image: 1 - image], ids=["painterly", "negative"])
@pytest.mark.parametrize("framing", ["cropped by the VAE", "zoomed", "stretched"])
def test_a_restyle_leaves_no_border_of_the_original(restyle, framing):
    original = IMAGE[:206, 150:453]
    expected = restyle(original)
    if framing == "cropped by the VAE":
        image, mask = run_paste_edit(original, expected[3:203, 3:299], region=torch.ones(1, 25, 37))
    else:
        image, mask = run_paste_edit(
            original, simulate_editor_output(expected, Size(160, 232 if framing == "zoomed" else 160), color_cast=0)
        )
    assert mask.min() == 1
    # A border of the original gives a ratio of 1, and uncovered strokes about 0.5. The limit is the midpoint.
    for border in ((0,), (-1,), (slice(None), 0), (slice(None), -1)):
        assert (image - expected)[border].abs().mean() < 0.75 * (original - expected)[border].abs().mean()


@pytest.mark.parametrize(("opacity", "blend"), [(1, 0), (0.7, 0), (1, 5)])
def test_only_the_user_mask_and_its_blend_band_change(opacity, blend):
    mask, result = torch.zeros(1, *SMALL_SIZE), SMALL_IMAGE.clone()
    mask[..., 39:68], result[:, 30:80] = opacity, 1 - SMALL_IMAGE[:, 30:80]
    image, weight = run_paste_edit(SMALL_IMAGE, result, mask=mask, blend=blend)
    columns = list(range(39 - blend, 68 + blend))
    assert (image != SMALL_IMAGE).any(2).any(0).nonzero()[:, 0].tolist() == columns
    assert weight.any(0).nonzero()[:, 0].tolist() == columns
    assert torch.allclose(image[:, 39:68], result[:, 39:68], atol=0.02)


def test_a_user_mask_pastes_a_change_below_the_detection_threshold():
    edit_mask = make_ellipse_mask(SMALL_SIZE)
    result = SMALL_IMAGE - 0.012 * edit_mask[..., None]
    assert torch.equal(run_paste_edit(SMALL_IMAGE, result)[0], SMALL_IMAGE)
    assert (run_paste_edit(SMALL_IMAGE, result, mask=edit_mask[None].float())[0] - result)[
        edit_mask
    ].abs().mean() < 0.003


@pytest.mark.parametrize("shape", [(64, 64), SMALL_SIZE])
def test_an_empty_mask_counts_as_unconnected(shape):
    result = recolor_region(SMALL_IMAGE, make_ellipse_mask(SMALL_SIZE))
    assert torch.equal(
        run_paste_edit(SMALL_IMAGE, result, mask=torch.zeros(1, *shape))[0], run_paste_edit(SMALL_IMAGE, result)[0]
    )


@pytest.mark.parametrize("sockets", [(), ("region",), ("region", "mask")])
def test_frames_are_pasted_independently(sockets):
    frames, edit_mask = (
        torch.stack([SMALL_IMAGE.roll(3 * frame, 1) for frame in range(3)]),
        make_ellipse_mask(SMALL_SIZE),
    )
    edits = [recolor_region(frames[0], edit_mask), frames[1], recolor_region(frames[2], edit_mask)]
    results = torch.stack([simulate_editor_output(edit, Size(80, 120)) for edit in edits])
    inputs = {"region": torch.ones(1, 10, 15), "mask": edit_mask[None].float()}
    inputs = {name: inputs[name] for name in sockets}
    images, masks = call_node(PasteEdit, original=frames, result=results, **inputs)
    assert torch.equal(images[1], frames[1])
    assert masks.amax((1, 2)).tolist() == [1, 0, 1]
    assert torch.equal(images[2], run_paste_edit(frames[2], results[2], **inputs)[0])


def test_a_frame_with_an_empty_mask_passes_through():
    masks = torch.stack([make_ellipse_mask(SMALL_SIZE).float(), torch.zeros(SMALL_SIZE)])
    results = recolor_region(SMALL_IMAGE, make_ellipse_mask(SMALL_SIZE)).expand(2, -1, -1, -1)
    images = call_node(PasteEdit, original=SMALL_IMAGE[None], result=results, mask=masks)[0]
    assert [torch.equal(image, SMALL_IMAGE) for image in images] == [False, True]


def test_a_video_reports_progress_and_can_be_interrupted(monkeypatch):
    updates, results = [], SMALL_IMAGE.expand(5, -1, -1, -1)

    def interrupt_after_second_frame(bar, value):
        bar.current = value
        updates.append(value / bar.total)
        comfy.model_management.interrupt_current_processing(updates[-1] >= 2 / 5)

    monkeypatch.setattr(comfy.utils.ProgressBar, "update_absolute", interrupt_after_second_frame)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        call_node(PasteEdit, original=SMALL_IMAGE[None], result=results)
    # Copying the originals takes the first 5%, and each frame a fifth of the rest.
    assert sorted({fraction for fraction in updates if fraction > 0.1}) == pytest.approx([0.24, 0.43], abs=0.002)


def test_the_output_does_not_depend_on_the_thread_count(monkeypatch):
    results = torch.stack(
        [recolor_region(SMALL_IMAGE, make_ellipse_mask(SMALL_SIZE, x)) for x in (0.3, 0.4, 0.5, 0.6, 0.7)]
    )
    outputs = []
    for thread_count in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda thread_count=thread_count: thread_count)
        outputs.append(call_node(PasteEdit, original=SMALL_IMAGE[None], result=results))
    assert all(map(torch.equal, *outputs))
    assert outputs[0][1].flatten(1).any(1).all()


def test_working_memory_does_not_grow_with_the_frame_count(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)

    def measure_working_memory(frame_count):
        results = recolor_region(SMALL_IMAGE, make_ellipse_mask(SMALL_SIZE)).expand(frame_count, -1, -1, -1)
        tracemalloc.start()
        outputs = call_node(PasteEdit, original=SMALL_IMAGE[None], result=results)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - sum(output.nbytes for output in outputs)

    short_video_bytes = measure_working_memory(2)
    assert measure_working_memory(10) < short_video_bytes + SMALL_IMAGE.nbytes


@pytest.mark.parametrize(
    "result", [CAT, torch.zeros(*RESULT_SIZE, 3), torch.rand(*RESULT_SIZE, 3)], ids=["cat", "black", "noise"]
)
def test_an_unrelated_result_is_rejected(result):
    with pytest.raises(ValueError, match="nothing in common"):
        run_paste_edit(IMAGE, result)


def test_with_a_region_an_unmatched_result_is_pasted_at_the_vae_crop():
    noise = torch.rand(96, 144, 3)
    assert torch.equal(run_paste_edit(SMALL_IMAGE, noise, region=torch.ones(1, 12, 18))[0][2:98, 3:147], noise)


@pytest.mark.parametrize("size", [(1, 1), (2, 90), (90, 3), (17, 23), (30, 2000)])
def test_a_tiny_or_thin_image_is_pasted(size):
    image = run_paste_edit(torch.full((*size, 3), 0.2), torch.full((*size, 3), 0.7))[0]
    assert torch.allclose(image, torch.tensor(0.7), atol=1e-3)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"original": torch.rand(2, 32, 32, 3)}, "`result` has 4 images but `original` has 2"),
        ({"original": torch.full((1, 32, 32, 3), torch.nan)}, "`original` holds NaN"),
        ({"result": torch.full((4, 32, 32, 3), torch.nan)}, "`result` holds NaN"),
        ({"region": torch.ones(3, 4, 4)}, "`result` has 4 images but `region` has 3"),
        ({"region": torch.ones(1, 4, 12)}, "`region` is 12x4"),
        ({"mask": torch.ones(1, 32, 64)}, "`mask` is 64x32"),
        ({"mask": torch.ones(3, 32, 32)}, "`mask` has 3"),
        ({"mask": torch.ones(3, 32, 32), "result": torch.rand(1, 32, 32, 3)}, "`mask` has 3"),
    ],
)
def test_invalid_inputs_are_rejected(inputs, message):
    with pytest.raises(ValueError, match=message):
        call_node(PasteEdit, **{"original": torch.rand(1, 32, 32, 3), "result": torch.rand(4, 32, 32, 3)} | inputs)


def test_a_pasted_edit_keeps_size_alpha_and_every_pixel_outside_its_region_and_has_no_drift():
    original, region = 0.2 + 0.5 * torch.rand(1, 70, 75, 4), torch.zeros(2, 8, 9)
    region[0, 2:5, 3:6] = 0.5
    result = (original[:, 3:67, 1:73, :3] - 0.03).repeat(2, 1, 1, 1)
    result[:, 24:32, 32:40] += 0.2
    change = call_node(PasteEdit, original=original, result=result, region=region)[0] - original
    assert torch.allclose(change[0, 27:35, 33:41, :3], torch.tensor(0.2), atol=1e-4)
    change[0, 15:47, 21:53, :3] = 0
    assert not change.any()


def test_a_region_that_covers_the_image_gives_the_result():
    original, result = torch.rand(2, 1, 32, 32, 3)
    assert torch.equal(call_node(PasteEdit, original=original, result=result, region=torch.ones(1, 4, 4))[0], result)


def test_each_latent_frames_region_applies_to_the_frames_that_it_encodes():
    frames, region = torch.zeros(9, 16, 16, 3), torch.tensor([0.0, 1.0, 0.0]).view(3, 1, 1).expand(3, 2, 2)
    pasted = call_node(PasteEdit, original=frames, result=frames + 1, region=region)[0]
    assert pasted.mean((1, 2, 3)).tolist() == [0, 1, 1, 1, 1, 0, 0, 0, 0]


@pytest.fixture
def gravel():
    return torch.from_numpy(skimage.data.gravel())[..., None].expand(-1, -1, 3) / 255


@pytest.fixture
def strip_mask():
    mask = torch.zeros(1, 512, 512)
    mask[:, 220:280, 80:420] = 1
    return mask


def test_under_a_user_mask_the_originals_detail_does_not_undo_a_retouch(gravel, strip_mask):
    scratched = gravel.clone()
    scratched[250, 100:400] -= 0.2
    retouched = run_paste_edit(scratched, resize_tensor(gravel, Size(256, 256)), mask=strip_mask)[0]
    assert abs((retouched - gravel)[250, 100:400].mean()) < 0.02


def test_under_a_user_mask_a_recolor_keeps_the_originals_detail(gravel, strip_mask):
    expected = recolor_region(gravel, strip_mask[0] > 0)
    result = resize_tensor(expected, Size(256, 256))
    image, upscaled = run_paste_edit(gravel, result, mask=strip_mask)[0], resize_tensor(result, Size(512, 512))
    assert (image - expected)[235:265, 95:405].std() < 0.5 * (upscaled - expected)[235:265, 95:405].std()


@pytest.mark.parametrize("levels", [(18, 0, -18), (12, 12, 12)], ids=["warmer", "brighter"])
def test_a_large_color_shift_with_no_other_change_is_the_edit(levels):
    expected = (SMALL_IMAGE + torch.tensor(levels) / 255).clamp(0, 1)
    assert compute_psnr(run_paste_edit(SMALL_IMAGE, expected)[0][None], expected[None]) > 40


def test_a_translation_of_an_object_on_white_is_the_edit():
    original = torch.where(make_ellipse_mask(Size(200, 300), radius=0.3)[..., None], IMAGE[:200, :300], 1)
    expected = original.roll(12, 1)
    assert compute_psnr(run_paste_edit(original, expected)[0][None], expected[None]) > 35


@pytest.mark.parametrize("backdrop", [1.0, 0.5])
@pytest.mark.parametrize("color", [(0.2, 0.2, 0.2), (0.3, 1, 0.4)], ids=["black", "green"])
def test_a_recolored_packshot_keeps_none_of_its_old_color(backdrop, color):
    cup = to_tensor(Image.open(SAMPLES_DIRECTORY / "easel-cup.png"))[..., 3:]
    original, expected = (
        torch.lerp(torch.tensor(backdrop), rgb, cup)
        for rgb in (IMAGE, IMAGE.mean(-1, keepdim=True) * torch.tensor(color))
    )
    result = call_node(
        PasteEdit, original=original[None], result=resize_tensor(expected, Size(320, 480)).clamp(0, 1)[None]
    )[0][0]
    assert (result - expected)[cup[..., 0] == 1].mean(0).abs().max() < 0.015
